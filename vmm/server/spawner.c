#include "vmm/server/spawner.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/base/thread.h"
#include "vmm/egress/plan.h"
#include "vmm/engine/kvm_host.h"
#include "vmm/jail/jail.h"
#include "vmm/policy/hook.h"
#include "vmm/sandbox/client.h"
#include "vmm/sandbox/launch.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/front.h"
#include "vmm/server/grants.h"
#include "vmm/server/keys.h"
#include "vmm/server/private_images.h"

enum {
    FD_REQUESTS = 3,
    FD_SENDER, /* the server's end of that socket, which each supervisor gets too */
};

#define OPEN_FLAGS_ALLOWED                                                                         \
    (O_ACCMODE | O_CREAT | O_EXCL | O_TRUNC | O_APPEND | O_DIRECTORY | O_NONBLOCK)

static struct key_sources key_sources;

/* A request that is well formed, and its reply. */
struct job {
    const char *first;
    const char *second;
    uint32_t number;
    const int *fds;
    int reply_socket;

    struct spawner_reply reply;
    int reply_fd;
};

static int refuse(const char *what, struct error *err)
{
    errno = EACCES;
    return fail(err, ERROR_DENIED, "the server's options and policies do not name %.900s", what);
}

static int reply_with_child(struct job *job, const struct child *child, int status)
{
    job->reply.pid = child->pid;
    job->reply_fd = child->pidfd;
    return status;
}

static int start_supervisor(struct job *job, struct error *err)
{
    struct child child = CHILD_NONE;

    return reply_with_child(job, &child, supervisor_exec(job->fds, FD_SENDER, &child, err));
}

static int start_hook(struct job *job, struct error *err)
{
    SCOPED_JSON json_object *hook = grants_find_hook(job->first);
    SCOPED_FREE const char **words = json_text_list(hook, 0);
    struct child child = CHILD_NONE;

    if (!hook || !words || !store_is_id(job->second))
        return refuse("this hook", err);
    const struct approval_settings settings = {.hook.items = words + 1, .hook_folder = words[0]};
    return reply_with_child(job, &child,
                            hook_exec(&child, &settings, job->second, job->fds[0], true, err));
}

static int pull(struct job *job, struct error *err)
{
    SCOPED_IMAGE struct image image = IMAGE_NONE;

    if (!grants_allow_pull(job->first))
        return refuse("this image", err);
    const struct pull_settings settings = {.cancel = job->reply_socket,
                                           .queue = *job->second ? job->second : NULL,
                                           .fetch.is_restricted = true};
    return image_open_or_pull(&image, job->first, &settings, err);
}

static int change_private_image(struct job *job, struct error *err)
{
    job->reply_fd = private_images_serve(job->fds[0], job->fds[1], job->reply_socket, err);
    return job->reply_fd < 0 ? -1 : 0;
}

static int probe_kvm(struct job *job, struct error *err)
{
    (void)job;
    return kvm_host_check(false, err);
}

static int probe_jail(struct job *job, struct error *err)
{
    return jail_require(job->number, err);
}

static int load_policy(struct job *job, struct error *err)
{
    return grants_load_policy(&key_sources, job->first, err);
}

static int save_keys(struct job *job, struct error *err)
{
    return key_sources.keys_file ? keys_save_for_server(key_sources.keys_file, job->fds[0], err)
                                 : refuse("a file of keys", err);
}

static int adopt_log(struct job *job, struct error *err)
{
    return grants_adopt_log(job->first, *job->second ? job->second : NULL, err);
}

static bool may_open(const char *path, int flags)
{
    const bool only_reads = !(flags & (O_ACCMODE | O_CREAT | O_TRUNC));

    return only_reads ? grants_allow_reading(path) : grants_allow_path(GRANT_WRITE, path);
}

static int open_file(struct job *job, struct error *err)
{
    const int flags = (int)job->number & OPEN_FLAGS_ALLOWED;

    if (!may_open(job->first, flags))
        return refuse(job->first, err);
    job->reply_fd = open(job->first, flags | O_NOFOLLOW | O_NOCTTY | O_CLOEXEC, 0600);
    return job->reply_fd < 0 ? fail_errno(err, "cannot open it") : 0;
}

static bool may_write_both(const struct job *job)
{
    return grants_allow_path(GRANT_WRITE, job->first) &&
           grants_allow_path(GRANT_WRITE, job->second);
}

/* A link in one of its folders lets the server write the file, so a policy must never get one. */
static int link_file(struct job *job, struct error *err)
{
    if (!(grants_is_server_path(job->second) ? grants_allow_path(GRANT_IMAGE, job->first)
                                             : may_write_both(job)))
        return refuse(job->first, err);
    return link(job->first, job->second) < 0 ? fail_errno(err, "cannot link it") : 0;
}

/* A log that root rotates stays its owner's. The server cannot see to that, having no CAP_CHOWN. */
static int rename_file(struct job *job, struct error *err)
{
    struct stat replaced;

    if (!may_write_both(job))
        return refuse(job->first, err);
    if (lstat(job->second, &replaced) == 0)
        (void)!lchown(job->first, replaced.st_uid, replaced.st_gid);
    return rename(job->first, job->second) < 0 ? fail_errno(err, "cannot rename it") : 0;
}

static int unlink_file(struct job *job, struct error *err)
{
    if (!grants_allow_path(GRANT_WRITE, job->first))
        return refuse(job->first, err);
    return unlink(job->first) < 0 ? fail_errno(err, "cannot remove it") : 0;
}

/* The server can make no socket and no symbolic link, so one in its folders is a supervisor's. */
static int connect_to_sandbox(struct job *job, struct error *err)
{
    char path[PATH_MAX] = "";

    if (readlink(fd_path(job->fds[0]).text, path, sizeof(path) - 1) < 0 ||
        !grants_is_server_path(path))
        return refuse(path, err);
    SCOPED_FD int connection = client_connect_folder(job->fds[0], err);
    if (connection < 0)
        return -1;
    job->reply_fd = job->number ? client_open_peer(connection) : fd_take(&connection);
    return 0;
}

static int resolve(struct job *job, struct error *err)
{
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM};
    char *text = job->reply.text;
    char host[HOST_SIZE];
    char address[INET6_ADDRSTRLEN];
    struct addrinfo *found;

    if (!host_parse(job->first, strlen(job->first), host))
        return refuse("this host", err);
    const int status = getaddrinfo(host, NULL, &hints, &found);
    if (status != 0)
        return fail(err, ERROR_HOST_ERROR, "cannot resolve it: %s", gai_strerror(status));
    for (const struct addrinfo *each = found; each; each = each->ai_next) {
        const size_t used = strlen(text);
        if (used + sizeof(address) + strlen(",[]") < sizeof(job->reply.text) &&
            !getnameinfo(each->ai_addr, each->ai_addrlen, address, sizeof(address), NULL, 0,
                         NI_NUMERICHOST))
            snprintf(text + used, sizeof(job->reply.text) - used,
                     each->ai_family == AF_INET6 ? "%s[%s]" : "%s%s", used ? "," : "", address);
    }
    freeaddrinfo(found);
    return 0;
}

static int check_vm(struct job *job, struct error *err)
{
    const char *uri = engine_connected_uri();

    if (*job->first && (!uri || strcmp(job->first, uri) != 0))
        return refuse("this libvirt", err);
    return job->number && !service.allow_weak_jail ? refuse("--allow-weak-jail", err) : 0;
}

static int check_log(struct job *job, struct error *err)
{
    if (!grants_allow_path(GRANT_WRITE, job->first))
        return refuse(job->first, err);
    return *job->second && !grants_allow_path(GRANT_READ, job->second) ? refuse(job->second, err)
                                                                       : 0;
}

static int make_environment(struct job *job, struct error *err)
{
    SCOPED_JSON json_object *sources = plan_read(job->fds[0], err);

    if (!sources)
        return -1;
    json_object_object_foreach (sources, name, source) {
        (void)name;
        if (!grants_allow_secret(source))
            return refuse("this source of a secret", err);
    }
    job->reply_fd = supervisor_gateway_environment(sources, err);
    return job->reply_fd < 0 ? -1 : 0;
}

static const struct operation {
    int (*run)(struct job *job, struct error *err);
    size_t fd_count; /* besides the socket for the reply */
} operations[SPAWNER_OP_COUNT] = {
    [SPAWNER_SUPERVISOR] = {start_supervisor, 2},
    [SPAWNER_HOOK] = {start_hook, 1},
    [SPAWNER_PULL] = {pull, 0},
    [SPAWNER_PRIVATE_IMAGE] = {change_private_image, 2},
    [SPAWNER_PROBE_KVM] = {probe_kvm, 0},
    [SPAWNER_PROBE_JAIL] = {probe_jail, 0},
    [SPAWNER_LOAD_POLICY] = {load_policy, 0},
    [SPAWNER_ADOPT_LOG] = {adopt_log, 0},
    [SPAWNER_SAVE_KEYS] = {save_keys, 1},
    [SPAWNER_OPEN] = {open_file, 0},
    [SPAWNER_LINK] = {link_file, 0},
    [SPAWNER_RENAME] = {rename_file, 0},
    [SPAWNER_UNLINK] = {unlink_file, 0},
    [SPAWNER_CONNECT] = {connect_to_sandbox, 1},
    [SPAWNER_RESOLVE] = {resolve, 0},
    [SPAWNER_CHECK_VM] = {check_vm, 0},
    [SPAWNER_CHECK_LOG] = {check_log, 0},
    [SPAWNER_ENVIRONMENT] = {make_environment, 1},
};

static bool is_well_formed(const struct spawner_request *request, size_t size, size_t fd_count)
{
    return size == sizeof(*request) && request->op < SPAWNER_OP_COUNT &&
           fd_count == 1 + operations[request->op].fd_count &&
           memchr(request->texts[0], '\0', PATH_MAX) && memchr(request->texts[1], '\0', PATH_MAX);
}

void spawner_serve(const struct spawner_request *request, size_t size,
                   const struct message_fds *fds)
{
    struct job job = {request->texts[0],
                      request->texts[1],
                      request->number,
                      fds->fds + 1,
                      fds->count > 0 ? fds->fds[0] : -1,
                      .reply_fd = -1};
    struct error err = {0};

    if (!is_well_formed(request, size, fds->count))
        error_set(&job.reply.error, ERROR_BAD_REQUEST, "the spawner got a malformed request");
    else if (operations[request->op].run(&job, &err) < 0)
        error_set(&job.reply.error, err.code ? err.code : ERROR_INTERNAL, "%s", err.message);
    job.reply.error_number = errno;
    SCOPED_MESSAGE_FDS struct message_fds result = {{job.reply_fd}, job.reply_fd >= 0};
    (void)!message_send(job.reply_socket, &job.reply, sizeof(job.reply), &result, MSG_DONTWAIT);
}

struct datagram {
    struct spawner_request request;
    ssize_t size;
    struct message_fds fds;
};

static void *serve_datagram(void *argument)
{
    SCOPED_FREE struct datagram *datagram = argument;

    if (datagram->size > 0)
        spawner_serve(&datagram->request, (size_t)datagram->size, &datagram->fds);
    message_fds_close(&datagram->fds);
    return NULL;
}

/* Each request has a thread, since a pull, a probe or a look-up takes seconds. */
static _Noreturn void serve_requests(void)
{
    for (;;) {
        struct datagram *datagram = memory_new(1, sizeof(*datagram));
        struct error ignored;

        datagram->size = message_receive(FD_REQUESTS, &datagram->request, sizeof(datagram->request),
                                         &datagram->fds, 0);
        if (datagram->size == 0)
            _exit(EXIT_MAYFLY);
        if (thread_start(serve_datagram, datagram, &ignored) < 0)
            serve_datagram(datagram);
    }
}

/* It keeps the server's signal mask, so a SIGTERM to their process group does not end it. */
static int become_spawner(const int ends[2], pid_t server)
{
    const int fds[] = {-1, -1, STDERR_FILENO, [FD_REQUESTS] = ends[0], [FD_SENDER] = ends[1]};
    const int null = open("/dev/null", O_RDWR | O_CLOEXEC);

    if (null < 0 || prctl(PR_SET_PDEATHSIG, SIGKILL, 0, 0, 0) < 0 || getppid() != server ||
        prctl(PR_SET_NAME, SPAWNER_PROCESS, 0, 0, 0) < 0 ||
        prctl(PR_SET_DUMPABLE, 0, 0, 0, 0) < 0 ||
        child_install_fds(fds, ARRAY_LEN(fds), null, (int *const[]){NULL}) < 0)
        return -1;
    return close_range(ARRAY_LEN(fds), ~0U, 0);
}

int spawner_start(const struct key_sources *keys, struct child *spawner, struct error *err)
{
    const pid_t server = getpid();
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return fail_errno(err, "cannot start the spawner");
    SCOPED_MESSAGE_FDS struct message_fds sockets = {{ends[0], ends[1]}, 2};
    key_sources = *keys;
    const pid_t pid = child_fork(spawner);
    if (pid == 0 && become_spawner(ends, server) < 0)
        _exit(EXIT_MAYFLY);
    if (pid == 0)
        serve_requests();
    if (pid < 0)
        return fail_errno(err, "cannot start the spawner");
    spawner_attach(fd_take(&sockets.fds[1]));
    return 0;
}
