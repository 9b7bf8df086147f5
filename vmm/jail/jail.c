#include "vmm/jail/jail.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/spawner.h"
#include "vmm/jail/landlock.h"
#include "vmm/jail/namespaces.h"
#include "vmm/jail/privilege.h"

const char *const jail_layer_names[JAIL_LAYER_COUNT] = {"seccomp", "privileges", "namespaces",
                                                        "landlock"};

/* The optional layers that some jail of this process has had. */
static atomic_uint layers_seen;

/* What the parent prepares for the child. */
struct entry {
    const struct jail_spec *spec;
    bool namespaces;
    int program;  /* -1 to enter the jail and run nothing */
    int landlock; /* -1 without Landlock */
    int report;   /* a pipe: an error goes down it, and a successful exec closes it */
    uid_t owner;
    gid_t group;
};

/* In its own namespace, getpid() is always 1. */
static pid_t host_pid(void)
{
    char text[16] = "";

    if (readlink("/proc/self", text, sizeof(text) - 1) < 0)
        return getpid();
    return (pid_t)strtol(text, NULL, 10);
}

static int filter_and_run(const struct entry *entry, struct error *err)
{
    static char *const no_environment[] = {NULL};
    const struct jail_spec *spec = entry->spec;
    uint64_t key = 0;

    if (spec->filter && getrandom(&key, sizeof(key), 0) != sizeof(key))
        return fail_errno(err, "cannot get a key for the jail");
    if (spec->filter && seccomp_enter_keyed(spec->filter, key, err) < 0)
        return -1;
    if (entry->program < 0)
        return 0;
    syscall(SYS_execveat, entry->program, "", spec->argv, no_environment, AT_EMPTY_PATH, key);
    return fail_errno(err, "cannot run %s", spec->program);
}

static int enter(struct entry *entry, struct error *err)
{
    const struct jail_spec *spec = entry->spec;
    SCOPED_FD int null = open("/dev/null", O_RDWR | O_CLOEXEC);
    int *const kept[] = {&entry->report, &entry->program, &entry->landlock, NULL};
    pid_t pid = host_pid();
    sigset_t no_signals;

    /* A session of its own leaves the jail no terminal, and none of the terminal's signals. */
    if (null < 0 || setsid() < 0 || chdir("/") < 0)
        return fail_errno(err, "cannot start the jail");
    /* Ask the OOM killer to pick a sandbox before anything else. Best effort. */
    if (fd_write_text(AT_FDCWD, "/proc/self/oom_score_adj", "1000") < 0)
        errno = 0;
    if (entry->namespaces && namespaces_set_up(spec, entry->owner, entry->group, err) < 0)
        return -1;
    if (child_install_fds(spec->fds, spec->fd_count, fd_take(&null), kept) < 0)
        return fail_errno(err, "cannot hand descriptors to the jail");
    if (privilege_limit_resources(spec, err) < 0 ||
        privilege_drop(entry->owner, pid, entry->namespaces, err) < 0)
        return -1;
    if (child_die_with_parent(entry->report) < 0)
        return fail_errno(err, "cannot tie the jail to its supervisor");
    if (entry->landlock >= 0 && landlock_enter(entry->landlock, err) < 0)
        return -1;
    sigemptyset(&no_signals);
    sigprocmask(SIG_SETMASK, &no_signals, NULL);
    return filter_and_run(entry, err);
}

/* Like fork(), with signals blocked in the child so that none of the caller's handlers runs. */
static pid_t clone_child(unsigned long flags, int *pidfd)
{
    sigset_t all;
    sigset_t before;

    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pid_t pid = (pid_t)syscall(SYS_clone, flags | CLONE_PIDFD | SIGCHLD, NULL, pidfd, NULL, NULL);
    if (pid != 0)
        pthread_sigmask(SIG_SETMASK, &before, NULL);
    return pid;
}

static int try_spawn(struct entry *entry, struct child *child, struct error *err)
{
    int ends[2];
    int pidfd = -1;

    if (pipe2(ends, O_CLOEXEC) < 0)
        return fail_errno(err, "cannot start the jail");
    SCOPED_FD int reader = ends[0];
    SCOPED_FD int writer = ends[1];

    pid_t pid = clone_child(entry->namespaces ? namespaces_clone_flags(entry->owner) : 0, &pidfd);
    if (pid == 0) {
        fd_close(&reader);
        entry->report = writer;
        _exit(enter(entry, err) < 0 && fd_write_all(entry->report, err, sizeof(*err)) < 0 ? 1 : 0);
    }
    if (pid < 0 && entry->namespaces)
        return namespaces_clone_failed(entry->owner, err);
    if (pid < 0)
        return fail_errno(err, "cannot start a process");

    *child = (struct child){.pid = pid,
                            .pidfd = pidfd,
                            .jail_layers = JAIL_ALWAYS | (entry->namespaces ? JAIL_NAMESPACES : 0) |
                                           (entry->landlock >= 0 ? JAIL_LANDLOCK : 0)};
    fd_close(&writer);
    struct error reported;
    ssize_t size = fd_read_full(reader, &reported, sizeof(reported));
    if (size == 0)
        return 0;
    child_destroy(child);
    if (size != sizeof(reported))
        return fail(err, ERROR_HOST_ERROR, "the jail failed and did not say why");
    *err = reported;
    return -1;
}

/* Whether failing to set up `layer` must fail the jail; if so, sets `err`. A jail may do without a
 * layer only if the host forbids it. If this process has had the layer before, the host does not
 * forbid it, whatever errno says now. */
static bool is_fatal(enum jail_layer layer, const struct error *failure, struct error *err)
{
    const bool forbidden = failure->code == ERROR_LAYER_FORBIDDEN;

    if (forbidden && !(layers_seen & layer))
        return false;
    *err = *failure;
    err->code = forbidden ? ERROR_HOST_ERROR : failure->code;
    return true;
}

static int start(const struct jail_spec *spec, int program, struct child *child,
                 struct jail_probe *probe, struct error *err)
{
    SCOPED_FD int landlock = landlock_prepare(spec, program, &probe->no_landlock);
    struct entry entry = {
        .spec = spec,
        .namespaces = true,
        .program = program,
        .landlock = landlock,
        .owner = geteuid(),
        .group = getegid(),
    };

    if (landlock < 0 && is_fatal(JAIL_LANDLOCK, &probe->no_landlock, err))
        return -1;
    probe->layers = landlock < 0 ? 0 : JAIL_LANDLOCK;
    layers_seen |= probe->layers;
    if (try_spawn(&entry, child, &probe->no_namespaces) == 0) {
        probe->layers |= JAIL_NAMESPACES;
        layers_seen |= JAIL_NAMESPACES;
        return 0;
    }
    if (is_fatal(JAIL_NAMESPACES, &probe->no_namespaces, err))
        return -1;
    if (spec->needs_hidden_files && landlock < 0)
        return fail(err, ERROR_WEAK_JAIL,
                    "this host allows neither namespaces nor Landlock, so the jail cannot hide "
                    "its files from %s ('mayfly doctor' says more)",
                    spec->argv[0]);
    entry.namespaces = false;
    return try_spawn(&entry, child, err);
}

static int start_with_workspace(const struct jail_spec *spec, int program, struct child *child,
                                struct error *err)
{
    struct entry entry = {
        .spec = spec,
        .namespaces = true,
        .program = program,
        .landlock = -1,
        .owner = geteuid(),
        .group = getegid(),
    };

    return try_spawn(&entry, child, err);
}

int jail_spawn(const struct jail_spec *spec, struct child *child, struct error *err)
{
    SCOPED_FD int program = open(spec->program, O_PATH | O_CLOEXEC);
    struct jail_probe probe;

    *child = CHILD_NONE;
    if (program < 0)
        return fail_errno(err, "cannot open %s", spec->program);
    if (spec->fd_count < 3 || spec->fd_count > JAIL_FDS_MAX)
        return fail(err, ERROR_INTERNAL, "a jail was given %zu descriptors", spec->fd_count);
    if (spec->workspace_size)
        return start_with_workspace(spec, program, child, err);
    return start(spec, program, child, &probe, err);
}

int jail_probe(const struct seccomp_filter *filter, struct jail_probe *probe, struct error *err)
{
    const int fds[] = {-1, -1, -1};
    const struct jail_spec spec = {.fds = fds, .fd_count = ARRAY_LEN(fds), .filter = filter};
    SCOPED_CHILD struct child child = CHILD_NONE;

    return start(&spec, -1, &child, probe, err);
}

int jail_confine_self(struct error *err)
{
    extern const struct seccomp_filter seccomp_supervisor;
    struct error refusal;
    SCOPED_FD int rules = landlock_deny_all(LANDLOCK_MAY_SIGNAL, &refusal);

    if (rules < 0 && is_fatal(JAIL_LANDLOCK, &refusal, err))
        return -1;
    if (prctl(PR_SET_DUMPABLE, 0, 0, 0, 0) < 0 || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0 ||
        setrlimit(RLIMIT_FSIZE, &(struct rlimit){JAIL_SELF_FILE_MAX, JAIL_SELF_FILE_MAX}) < 0)
        return fail_errno(err, "cannot give up privileges");
    if (rules >= 0 && landlock_enter(rules, err) < 0)
        return fail_within(err, "cannot confine the supervisor");
    return seccomp_enter(&seccomp_supervisor, err);
}

int jail_require(unsigned layers, struct error *err)
{
    struct jail_probe probe;

    if (!(layers & JAIL_OPTIONAL & ~layers_seen))
        return 0;
    if (spawner_is_attached()) {
        const int status = spawner_call(&SPAWNER_CALL(SPAWNER_PROBE_JAIL, .number = layers), err);
        layers_seen |= status < 0 ? 0 : layers;
        return status;
    }
    if (jail_probe(NULL, &probe, err) < 0)
        return -1;
    const unsigned missing = layers & JAIL_OPTIONAL & ~probe.layers;
    if (!missing)
        return 0;
    return fail(err, ERROR_WEAK_JAIL,
                "the policy's \"jail\" requires %s, which this host forbids ('mayfly doctor' says "
                "more): %s",
                jail_layer_names[__builtin_ctz(missing)],
                (missing & JAIL_NAMESPACES ? probe.no_namespaces : probe.no_landlock).message);
}
