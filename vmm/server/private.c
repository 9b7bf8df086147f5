#include "vmm/server/private.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/pidfd.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/un.h>
#include <unistd.h>

#include "vmm/base/child.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/random.h"
#include "vmm/server/inline_policy.h"
#include "vmm/server/session_table.h"

#define KEY_DIGITS 40
#define FOLDER_TEMPLATE "/mayfly-XXXXXX"
#define SOCKET_NAME "/socket"
#define SOCKET_PATH_SIZE sizeof(((struct sockaddr_un *)NULL)->sun_path)
/* Much longer than a server that does not drain takes to stop. */
#define STOP_TIMEOUT (60 * SECOND)

static char caller_key[KEY_DIGITS + 1];
static char approver_key[KEY_DIGITS + 1];
static char policy_file[PATH_MAX];
static char folder[SOCKET_PATH_SIZE]; /* empty with --listen */

static struct sha256_digest make_key(char key[KEY_DIGITS + 1])
{
    random_hex(key, KEY_DIGITS);
    return sha256_of(key, KEY_DIGITS);
}

int private_configure(struct serve_options *options, struct error *err)
{
    unsetenv("MAYFLY_API_KEY");
    options->keys = (struct key_sources){.policy_file = options->keys.policy_file};
    options->keys.private_key = make_key(caller_key);
    options->keys.private_approver = make_key(approver_key);
    /* $MAYFLY_CGROUP names the cgroup of another server, which tidies it as its own. */
    options->cgroup = "none";
    options->drain_timeout = 0;
    service.on_stop = ON_STOP_KILL;
    if (!options->keys.policy_file || strcmp(options->keys.policy_file, "-") != 0)
        return 0;
    options->keys.policy_file = policy_file;
    return inline_policy_store(STDIN_FILENO, policy_file, err);
}

static int choose_socket(struct serve_options *options, struct error *err)
{
    const char *parent = getenv("TMPDIR");

    if (!parent || *parent != '/' ||
        strlen(parent) + sizeof(FOLDER_TEMPLATE SOCKET_NAME) > SOCKET_PATH_SIZE)
        parent = "/tmp";
    snprintf(folder, sizeof(folder), "%s" FOLDER_TEMPLATE, parent);
    if (!mkdtemp(folder))
        return fail_errno(err, "cannot make a folder for the server's socket in %s", parent);
    options->listen = text_format("unix:%s" SOCKET_NAME, folder);
    return 0;
}

static void remove_folder(void)
{
    SCOPED_FREE char *socket_path = text_format("%s" SOCKET_NAME, folder);

    if (!*folder)
        return;
    unlink(socket_path);
    rmdir(folder);
}

static void collect_own(void *ids, const struct sandbox_entry *entry)
{
    SCOPED_TENANT struct tenant *tenant = tenants_find(PRIVATE_KEY);

    if (entry->state != SANDBOX_SNAPSHOT && session_belongs_to(entry, tenant))
        json_append_text(ids, entry->id);
}

/* Finds none unless the server was killed, or ran out of time. */
static void kill_sandboxes(void)
{
    SCOPED_JSON json_object *ids = json_new_array();
    struct error ignored;

    (void)!store_each(collect_own, ids, NULL, &ignored);
    for (size_t i = 0; i < json_length(ids); i++) {
        SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;

        if (store_open(&entry, json_text(json_object_array_get_idx(ids, i)), &ignored) == 0)
            (void)!client_kill(&entry, "shutdown", NULL, &ignored);
    }
}

/* Standard input alone would not do, since the program's forked children hold its pipe open. The
 * parent alone would not either: it may be a wrapper, and it may exec. */
static void await_end(const struct child *server, int parent)
{
    sigset_t blocked;

    sigprocmask(SIG_BLOCK, NULL, &blocked);
    sigdelset(&blocked, SIGCHLD);
    SCOPED_FD int signals = signalfd(-1, &blocked, SFD_CLOEXEC);
    struct pollfd waits[] = {{STDIN_FILENO, POLLIN, 0},
                             {parent, POLLIN, 0},
                             {server->pidfd, POLLIN, 0},
                             {signals, POLLIN, 0}};

    TEMP_FAILURE_RETRY(poll(waits, ARRAY_LEN(waits), -1));
}

static _Noreturn void watch(struct child *server, int parent, void (*forget)(const struct tenant *))
{
    SCOPED_TENANT struct tenant *tenant = tenants_find(PRIVATE_KEY);

    await_end(server, parent);
    pidfd_send_signal(server->pidfd, SIGTERM, NULL, 0);
    const int status = child_wait(server, clock_now() + STOP_TIMEOUT);
    child_destroy(server);
    kill_sandboxes();
    forget(tenant);
    remove_folder();
    _exit(status < 0 ? EXIT_MAYFLY : status);
}

int private_start_watchdog(struct serve_options *options, void (*forget)(const struct tenant *),
                           struct error *err)
{
    /* There is none if the parent is in another namespace. */
    SCOPED_FD int parent = pidfd_open(getppid(), 0);
    const pid_t watchdog = getpid();
    struct child server = CHILD_NONE;

    /* A program that ignores this passes that on, and no child could then be waited for. */
    signal(SIGCHLD, SIG_DFL);
    if (!options->listen && choose_socket(options, err) < 0)
        return -1;
    const pid_t pid = child_fork(&server);
    if (pid > 0)
        watch(&server, parent, forget);
    if (pid == 0 && prctl(PR_SET_PDEATHSIG, SIGTERM, 0, 0, 0) == 0 && getppid() == watchdog)
        return 0;
    error_set_errno(err, "cannot start the server's watchdog");
    remove_folder();
    return -1;
}

/* Takes `report`. */
static void print_report(json_object *report)
{
    SCOPED_JSON json_object *owned = report;

    printf("%s\n", json_format(owned, false, NULL));
    fflush(stdout);
}

void private_report_ready(const struct listener *listener)
{
    json_object *report = json_new_object();
    char address[256];

    listener_describe(listener, address, sizeof(address));
    const char *scheme = listener_path(listener) ? "" : service.has_tls ? "https://" : "http://";
    SCOPED_FREE char *url = text_format("%s%s", scheme, address);
    json_set_flag(report, "ok", true);
    json_set_text(report, "url", url);
    json_set_text(report, "key", caller_key);
    json_set_text(report, "approver_key", approver_key);
    print_report(report);
}

void private_report_failure(const struct error *err)
{
    json_object *report = json_new_object();

    json_set_flag(report, "ok", false);
    json_set(report, "error", control_error_json(err));
    print_report(report);
}
