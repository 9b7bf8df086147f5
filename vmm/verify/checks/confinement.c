/* Checks the two programs that parse what strangers send over the network: the server, and the
 * registry client. */
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <linux/capability.h>
#include <netinet/in.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/image/protocol.h"
#include "vmm/jail/jail.h"
#include "vmm/verify/api.h"
#include "vmm/verify/check.h"
#include "vmm/verify/process_memory.h"

#define CONNECT_TIMEOUT (120 * SECOND)

static void observe_privileges(struct verify_run *verify, const struct process_info *process)
{
    size_t unprivileged = 0;
    char pattern[64];
    glob_t threads = {0};

    snprintf(pattern, sizeof(pattern), "/proc/%d/task/*", process->pid);
    glob(pattern, 0, NULL, &threads);
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        const uint64_t held = strtoull(status_read(threads.gl_pathv[i], "CapPrm").text, NULL, 16);
        unprivileged += !(held & ~(uint64_t)CAP_TO_MASK(CAP_DAC_READ_SEARCH)) &&
                        strcmp(status_read(threads.gl_pathv[i], "NoNewPrivs").text, "0") != 0;
    }
    observe(verify, unprivileged > 0 && unprivileged == threads.gl_pathc,
            "%s: %zu of %zu threads have given up their privileges", process->name, unprivileged,
            threads.gl_pathc);
    globfree(&threads);
}

/* The control is a child of verify's own, which is dumpable. */
static int observe_dumpable(struct verify_run *verify, const struct process_info *process,
                            struct error *err)
{
    SCOPED_CHILD struct child control = CHILD_NONE;
    const pid_t pid = child_fork(&control);

    if (pid == 0)
        _exit(prctl(PR_SET_PDEATHSIG, SIGKILL, 0, 0, 0) < 0 || pause() < 0 ? EXIT_FAILURE : 0);
    if (pid < 0)
        return fail_errno(err, "cannot start a process");
    if (!process_is_dumpable(pid))
        return not_tested(verify, "this host does not show whether %s is dumpable", process->name);
    const bool dumpable = process_is_dumpable(process->pid);
    observe(verify, !dumpable, "%s: %s", process->name, dumpable ? "dumpable" : "not dumpable");
    return 0;
}

static int observe_process(struct verify_run *verify, const struct process_info *process,
                           struct error *err)
{
    char folder[32];

    snprintf(folder, sizeof(folder), "/proc/%d", process->pid);
    observe_seccomp(verify, process, folder);
    observe_privileges(verify, process);
    return observe_dumpable(verify, process, err);
}

/* Linux does not show another process's Landlock rules. So each check makes this call fail, and
 * expects the program not to go on. */
static const struct job_host without_landlock = {.refused_call = SYS_landlock_restrict_self,
                                                 .refusal = EPERM};

static int host_has_landlock(struct verify_run *verify, struct error *err)
{
    struct jail_probe allowed;

    if (jail_probe(NULL, &allowed, err) < 0)
        return -1;
    if (allowed.layers & JAIL_LANDLOCK)
        return 1;
    return not_tested(verify, "this host does not allow Landlock, so its files are not limited: %s",
                      allowed.no_landlock.message);
}

static int check_server(struct verify_run *verify, struct error *err)
{
    struct job_host host = {.api_key = verify->api_key.text};
    SCOPED_JSON json_object *known = json_new_object();
    SCOPED_JOB struct job server = JOB_NONE;
    SCOPED_JOB struct job other = JOB_NONE;
    struct error refusal = {0};

    if (api_start_server(verify, &server, &host, known, err) < 0 ||
        observe_process(verify, &(struct process_info){server.process.pid, .name = "mayfly-serve"},
                        err) < 0)
        return -1;
    const int allowed = host_has_landlock(verify, err);
    if (allowed <= 0)
        return allowed;
    host = without_landlock;
    host.api_key = verify->api_key.text;
    const bool listens = api_start_server(verify, &other, &host, known, &refusal) == 0;
    observe(verify, !listens && strstr(refusal.message, "confine the server"),
            "without Landlock: %s", listens ? "it listens" : refusal.message);
    return 0;
}

/* Starts a pull from a port that never answers. Returns the client once it has connected there. */
static const struct process_info *start_pull(struct verify_run *verify, struct job *job,
                                             int listener, struct error *err)
{
    struct sockaddr_in address = {AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof(address);
    json_object *arguments = json_new_text_array(WORDS("image", "pull"));

    if (bind(listener, &address, size) < 0 || listen(listener, 1) < 0 ||
        getsockname(listener, &address, &size) < 0) {
        json_object_put(arguments);
        error_set_errno(err, "cannot listen on 127.0.0.1");
        return NULL;
    }
    json_append(arguments, new_text("127.0.0.1:%u/verify:1", ntohs(address.sin_port)));
    /* The scratch folder's own image store is the operator's. */
    const struct job_host host = {.state_folder = verify_run_path(verify, "pull")};
    if (job_spawn(verify, job, arguments, &host, err) < 0)
        return NULL;
    struct pollfd waits[] = {
        {listener, POLLIN, 0}, {job->process.pidfd, POLLIN, 0}, {verify->interrupt, POLLIN, 0}};
    poll(waits, ARRAY_LEN(waits), clock_poll_timeout(clock_now() + CONNECT_TIMEOUT));
    if (!waits[0].revents) {
        (void)job_fail_with_stderr(job, err);
        return NULL;
    }
    if (process_tree_find(&job->process_tree, job->process.pid, err) < 0)
        return NULL;
    /* Its name ends so in the tests' weakened build too. */
    for (size_t i = 0; i < job->process_tree.count; i++) {
        if (strstr(job->process_tree.members[i].name, "-fetch"))
            return &job->process_tree.members[i];
    }
    error_set(err, ERROR_HOST_ERROR, FETCHER_PROGRAM " is not in sight in /proc");
    return NULL;
}

static int check_fetch(struct verify_run *verify, struct error *err)
{
    SCOPED_FD int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    SCOPED_JOB struct job pull = JOB_NONE;
    const struct process_info *client = start_pull(verify, &pull, listener, err);
    char program[PATH_MAX] = "";
    char arguments[32];

    if (!client || observe_process(verify, client, err) < 0)
        return -1;
    const int allowed = host_has_landlock(verify, err);
    if (allowed <= 0)
        return allowed;

    /* It is run by itself, since a pull would fail at the converter's jail first. It is asked for
     * no file, and so just exits. */
    snprintf(arguments, sizeof(arguments), "/proc/%d/cmdline", client->pid);
    fd_read_text(AT_FDCWD, arguments, program, sizeof(program));
    struct job_host host = without_landlock;
    host.program = program;
    const int refused = job_command(verify, WORDS("127.0.0.1", "verify"), &host, err);
    if (refused < 0 || job_require(verify, WORDS("127.0.0.1", "verify"),
                                   &(struct job_host){.program = program}, err) < 0)
        return -1;
    observe(verify, refused != 0, "it otherwise exits with 0, and without Landlock with %d",
            refused);
    return 0;
}

const struct check confinement_checks[] = {
    {"serve.confined",
     "The host examines a server that is listening, and starts one that cannot use Landlock.",
     "Every thread has a filter and no privileges. Without its file rules it does not start.",
     "ASI05 AC-6 CM-7 SC-39 ", check_server, AFTER_SUCCESSOR},
    {"fetch.confined",
     "The host examines the registry client once it has connected, and starts one that cannot use "
     "Landlock.",
     "It has a filter and no privileges. Without its file rules it does not start.",
     "ASI05 AC-6 CM-7 SC-39 ", check_fetch, AFTER_SUCCESSOR},
    {0},
};
