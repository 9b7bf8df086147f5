#include "vmm/sandbox/launch.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/base/paths.h"
#include "vmm/base/spawner.h"

/* How long a supervisor gets to destroy its VM, which libvirt can make slow. */
#define TEARDOWN_TIMEOUT (60 * SECOND)
#define PING_TIMEOUT (10 * SECOND)

/* The variables that say where things are. The caller's others may be secrets, of any sandbox. */
static const char *const needed[] = {"PATH",
                                     "HOME",
                                     "LD_LIBRARY_PATH",
                                     "MAYFLY_HOME",
                                     "MAYFLY_CONNECT",
                                     "MAYFLY_LIBVIRT_DIR",
                                     "LIBVIRT_DEFAULT_URI",
                                     "SSL_CERT_FILE",
                                     "XDG_CACHE_HOME",
                                     "XDG_DATA_HOME",
                                     "XDG_RUNTIME_DIR",
                                     NULL};
static const char *const for_dialling[] = {"https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY",
                                           "no_proxy",    "NO_PROXY",    "all_proxy",  "ALL_PROXY",
                                           "LOCALDOMAIN", "RES_OPTIONS", NULL};

static bool sets(const char *variable, const char *name)
{
    return name && !strncmp(variable, name, strlen(name)) && variable[strlen(name)] == '=';
}

static bool sets_any(const char *variable, const char *const *names)
{
    while (*names && !sets(variable, *names))
        names++;
    return *names;
}

/* The strings are borrowed from `environ`. */
static const char **needed_environment(void)
{
    const char **kept = memory_new(text_list_length((const char **)environ) + 1, sizeof(*kept));
    size_t count = 0;

    for (char **variable = environ; variable && *variable; variable++) {
        if (sets_any(*variable, needed))
            kept[count++] = *variable;
    }
    return kept;
}

/* A secret's command, and a library that is preloaded (to resolve names, say), are the operator's
 * own code. They may need any of the operator's variables. */
static bool is_for_gateway(const char *variable, json_object *sources)
{
    json_object_object_foreach (sources, name, source) {
        (void)name;
        if (json_length(json_get(source, "from_command", json_type_array)) > 0 ||
            sets(variable, json_get_text(source, "from_env")))
            return true;
        if (json_get_flag(source, "aws") && json_get_text(source, "from_env") &&
            (sets(variable, "AWS_ACCESS_KEY_ID") || sets(variable, "AWS_SESSION_TOKEN")))
            return true;
    }
    return sets_any(variable, needed) || sets_any(variable, for_dialling) || getenv("LD_PRELOAD");
}

int supervisor_gateway_environment(json_object *sources, struct error *err)
{
    SCOPED_FD int file = memfd_create("environment", MFD_CLOEXEC);

    for (char **variable = environ; file >= 0 && variable && *variable; variable++) {
        if (is_for_gateway(*variable, sources) &&
            fd_write_all(file, *variable, strlen(*variable) + 1) < 0)
            fd_close(&file);
    }
    if (file < 0 || lseek(file, 0, SEEK_SET) < 0)
        return fail_errno(err, "cannot pass the secrets on");
    return fd_take(&file);
}

/* Fills in our ends, and the supervisor's. */
static int make_sockets(struct supervisor_handle *handle, struct message_fds *theirs,
                        struct error *err)
{
    int ends[2];

    *handle = SUPERVISOR_NONE;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return fail_errno(err, "cannot start a supervisor");
    handle->lifeline = LINK_OVER(ends[0], CONTROL_FRAME_MAX);
    theirs->fds[theirs->count++] = ends[1];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return fail_errno(err, "cannot start a supervisor");
    handle->launcher = ends[0];
    theirs->fds[theirs->count++] = ends[1];
    return 0;
}

int supervisor_exec(const int sockets[2], int spawner, struct child *process, struct error *err)
{
    SCOPED_FREE const char **env = needed_environment();
    char program[PATH_MAX];

    if (paths_shipped(SUPERVISOR_PROGRAM, program, err) < 0)
        return -1;
    const int fds[] = {-1, -1, -1, sockets[0], sockets[1], [SUPERVISOR_FD_SPAWNER] = spawner};
    const struct child_spec spec = {.program = program,
                                    .argv = (const char *const[]){SUPERVISOR_PROGRAM, NULL},
                                    .env = env,
                                    .fds = fds,
                                    .fd_count = ARRAY_LEN(fds) - (spawner < 0),
                                    .outlives_parent = true,
                                    .is_sibling = spawner >= 0};
    return child_spawn(&spec, process, err);
}

int supervisor_spawn(struct supervisor_handle *handle, struct error *err)
{
    SCOPED_MESSAGE_FDS struct message_fds theirs = {0};

    if (make_sockets(handle, &theirs, err) < 0)
        return -1;
    if (!spawner_is_attached())
        return supervisor_exec(theirs.fds, -1, &handle->process, err);
    return spawner_start_child(&SPAWNER_CALL(SPAWNER_SUPERVISOR, .fds = theirs), &handle->process,
                               err);
}

static int become_supervisor(const struct message_fds *theirs, pid_t parent)
{
    const int fds[] = {-1, -1, -1, theirs->fds[0], theirs->fds[1]};
    const int null = open("/dev/null", O_RDWR | O_CLOEXEC);
    const char **kept = needed_environment();

    for (char **variable = environ; variable && *variable; variable++) {
        if (!sets_any(*variable, needed))
            explicit_bzero(*variable, strlen(*variable));
    }
    environ = (char **)kept;
    /* A session of its own keeps the terminal's signals away. */
    if (null < 0 || setsid() < 0 || prctl(PR_SET_PDEATHSIG, SIGKILL, 0, 0, 0) < 0 ||
        getppid() != parent || prctl(PR_SET_NAME, SUPERVISOR_PROGRAM, 0, 0, 0) < 0 ||
        child_install_fds(fds, ARRAY_LEN(fds), null, (int *const[]){NULL}) < 0)
        return -1;
    return close_range(ARRAY_LEN(fds), ~0U, 0);
}

int supervisor_fork(struct supervisor_handle *handle, int (*serve)(void), struct error *err)
{
    SCOPED_MESSAGE_FDS struct message_fds theirs = {0};
    const pid_t parent = getpid();

    if (make_sockets(handle, &theirs, err) < 0)
        return -1;
    const pid_t pid = child_fork(&handle->process);
    if (pid == 0)
        _exit(become_supervisor(&theirs, parent) < 0 ? EXIT_MAYFLY : serve());
    return pid < 0 ? fail_errno(err, "cannot start a supervisor") : 0;
}

static int send_request(struct supervisor_handle *handle, const char *op, json_object *request,
                        const struct message_fds *fds, const struct layer_files *layers,
                        struct error *err)
{
    if (control_put_request(&handle->lifeline, op, request, err) < 0)
        return -1;
    /* If it has ended, the wait for its answer finds out why. */
    if (fds && layer_files_send(handle->launcher, fds, layers) < 0 && errno != EPIPE &&
        errno != ECONNRESET)
        return fail_errno(err, "cannot reach the sandbox's supervisor");
    control_send_queued(&handle->lifeline);
    handle->booted = true;
    return 0;
}

int supervisor_send(struct supervisor_handle *handle, const char *op, json_object *request,
                    const struct message_fds *fds, struct error *err)
{
    return send_request(handle, op, request, fds, NULL, err);
}

int supervisor_send_boot(struct supervisor_handle *handle, json_object *request,
                         const struct message_fds *fds, const struct layer_files *layers,
                         struct error *err)
{
    return send_request(handle, "boot", request, fds, layers, err);
}

int supervisor_prewarm(struct supervisor_handle *handle, json_object *vm, const struct image *image,
                       bool expects_python, int cancel, struct error *err)
{
    SCOPED_MESSAGE_FDS struct message_fds fds = {
        {open(fd_path(image->root).text, O_RDONLY | O_CLOEXEC)}, 1};

    if (fds.fds[0] < 0)
        return fail_errno(err, "cannot open the image again");
    json_object *request = json_new_object();
    json_set(request, "vm", json_copy(vm));
    json_set_flag(request, "prewarm", true);
    json_set_flag(request, "may_idle", true);
    json_set_flag(request, "expects_python", expects_python);
    if (supervisor_send_boot(handle, request, &fds, image->layers, err) < 0)
        return -1;
    handle->lifeline.cancel = cancel;
    SCOPED_JSON json_object *answer = control_answer(&handle->lifeline, err);
    handle->lifeline.cancel = -1;
    return answer ? 0 : -1;
}

bool supervisor_is_ready(struct supervisor_handle *handle)
{
    struct link *lifeline = &handle->lifeline;
    struct error ignored;

    lifeline->timeout_left = PING_TIMEOUT;
    link_put(lifeline, FRAME_PING, 0, NULL, 0);
    SCOPED_JSON json_object *answer = control_answer(lifeline, &ignored);
    lifeline->timeout_left = NO_DEADLINE;
    return answer;
}

void supervisor_destroy(struct supervisor_handle *handle)
{
    /* Before it has opened, it may be building a template, and not be watching its lifeline. */
    if (handle->opened && handle->lifeline.fd >= 0 && handle->process.pidfd >= 0) {
        shutdown(handle->lifeline.fd, SHUT_RDWR);
        child_wait(&handle->process, clock_now() + TEARDOWN_TIMEOUT);
    }
    if (handle->lifeline.fd >= 0)
        child_destroy(&handle->process);
    fd_close(&handle->process.pidfd);
    link_close(&handle->lifeline);
    fd_close(&handle->launcher);
    *handle = SUPERVISOR_NONE;
}
