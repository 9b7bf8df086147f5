#include "vmm/server/cgroups.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/paths.h"
#include "vmm/base/thread.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/cgroup_root.h"
#include "vmm/server/log.h"

#define SANDBOXES "sandboxes"
#define POOL "pool"

/* Beyond the guest's own memory: page tables, QEMU, the broker, and a template being built. */
#define MEMORY_EXTRA (512 * MIB)
#define MEMORY_EXTRA_FRACTION 16
/* The broker and the gateway each have a thread for each of the guest's connections. */
#define PIDS_MAX 1024
#define WEIGHT_PER_CPU 100

#define MOVE_DELAY (200 * MILLISECOND)
#define TICK_MS 100
#define REMOVE_INTERVAL (2 * SECOND)
#define ATTEMPTS_MAX 5

/* A pooled VM that has been handed out, and is still in the pool's cgroup. */
struct move {
    TAILQ_ENTRY(move) link;
    pid_t supervisor;
    json_object *spec; /* only its key_id, id and vm */
    int64_t due;
};

static char root_path[PATH_MAX];
static struct error no_root;
static int sandboxes = -1;
static const char *controllers;
static char io_max[96];
static bool state_is_in_memory;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, move) moves = TAILQ_HEAD_INITIALIZER(moves);

/* The functions that take no `struct error` fail with -1 and errno. */

static int open_group(int parent, const char *name)
{
    if (mkdirat(parent, name, 0755) < 0 && errno != EEXIST)
        return -1;
    return openat(parent, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

static int write_number(int group, const char *file, uint64_t number)
{
    char text[24];

    snprintf(text, sizeof(text), "%" PRIu64, number);
    return fd_write_text(group, file, text);
}

static int enable_controllers(int group)
{
    return fd_write_text(group, "cgroup.subtree_control", controllers);
}

/* A process may fork meanwhile, so the list is read until it is empty. One that is exiting stays on
 * the list for a moment, and cannot be moved. */
static int move_all(int from, int to)
{
    char list[PIDS_MAX * sizeof("4194304")];

    for (int i = 0; i < ATTEMPTS_MAX && fd_read_text(from, "cgroup.procs", list, sizeof(list)) > 0;
         i++) {
        for (char *line = list, *end; (end = strchr(line, '\n')); line = end + 1) {
            *end = '\0';
            /* A process outside our PID namespace, such as a kernel thread of KVM's, is listed as
             * 0. To write that would move the server. */
            if (strcmp(line, "0") != 0 && fd_write_text(to, "cgroup.procs", line) < 0 &&
                errno != ESRCH)
                return -1;
        }
    }
    return 0;
}

/* Limits are for a whole disk, not for a partition. */
static int limit_disk_rate(int state, uint64_t rate, struct error *err)
{
    struct stat info = {0};
    char disk[32];

    fstat(state, &info);
    SCOPED_FREE char *path =
        text_format("/sys/dev/block/%u:%u", major(info.st_dev), minor(info.st_dev));
    SCOPED_FD int device = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    const bool is_partition = faccessat(device, "partition", F_OK, 0) == 0;
    if (!strstr(controllers, "+io") ||
        fd_read_text(device, is_partition ? "../dev" : "dev", disk, sizeof(disk)) <= 0)
        return fail(err, ERROR_BAD_USAGE,
                    "--max-disk-rate needs a cgroup with the io controller, and a state folder "
                    "that is on one block device");
    snprintf(io_max, sizeof(io_max), "%.*s rbps=%" PRIu64 " wbps=%" PRIu64,
             (int)strcspn(disk, "\n"), disk, rate, rate);
    return 0;
}

static int prepare_root(int root)
{
    SCOPED_FD int server = open_group(root, CGROUP_SERVER);

    if (server < 0 || move_all(root, server) < 0 || enable_controllers(root) < 0 ||
        (sandboxes = open_group(root, SANDBOXES)) < 0)
        return -1;
    return enable_controllers(sandboxes);
}

int cgroups_begin(const char *setting, uint64_t disk_rate, struct error *err)
{
    struct statfs info;

    if (cgroup_root_find(setting, root_path, &no_root) < 0) {
        *err = no_root;
        if (disk_rate)
            return fail_within(err, "--max-disk-rate needs a cgroup");
        return cgroup_root_is_required(setting) ? fail_within(err, "--cgroup") : 0;
    }
    SCOPED_FD int root = open(root_path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    SCOPED_FD int state = paths_open_state(".", err);
    controllers =
        cgroup_root_has_controller(root, "io") ? "+cpu +memory +pids +io" : "+cpu +memory +pids";
    if (state < 0 || (disk_rate && limit_disk_rate(state, disk_rate, err) < 0))
        return -1;
    state_is_in_memory = fstatfs(state, &info) == 0 && info.f_type == TMPFS_MAGIC;
    if (prepare_root(root) < 0)
        return fail_errno(err, "cannot set up the cgroup %s ('--cgroup none' does without)",
                          root_path);
    return 0;
}

const char *cgroups_folder(void)
{
    return sandboxes < 0 ? NULL : root_path;
}

/* Root's supervisors have capabilities that the confined server lacks, so it could not move them to
 * another cpuset. They must be born in the right one. */
int cgroups_place_spawner(pid_t spawner, struct error *err)
{
    SCOPED_FREE char *members = text_format("%s/" CGROUP_SERVER "/cgroup.procs", root_path);

    if (sandboxes >= 0 && geteuid() == 0 && write_number(AT_FDCWD, members, (uint64_t)spawner) < 0)
        return fail_errno(err, "cannot write to %s", members);
    return 0;
}

void cgroups_describe(json_object *details)
{
    json_set_text(details, "cgroup", cgroups_folder());
    if (sandboxes < 0)
        json_set_text(details, "no_cgroup", no_root.message);
}

static int set_limits(int group, const struct vm_size *size)
{
    /* On a tmpfs, the scratch disk and a snapshot are memory that the kernel cannot take back. */
    const uint64_t files = state_is_in_memory ? 2 * size->disk + size->memory : 0;
    const uint64_t extra = MEMORY_EXTRA + size->memory / MEMORY_EXTRA_FRACTION + files;

    if (write_number(group, "memory.max", size->memory + extra) < 0 ||
        write_number(group, "cpu.weight", (uint64_t)size->cpus * WEIGHT_PER_CPU) < 0 ||
        write_number(group, "pids.max", PIDS_MAX) < 0)
        return -1;
    return *io_max ? fd_write_text(group, "io.max", io_max) : 0;
}

/* Makes a sandbox's cgroup, and moves into it `process`, or else all that is in the cgroup `from`.
 * The owner's cgroup is made only once that has failed, as enabling controllers is slow. Any server
 * may remove either of them while it is empty, which takes another attempt. */
static int fill_group(const char *owner, const char *name, json_object *vm, pid_t process, int from)
{
    const struct vm_size size = spec_vm_size(vm);
    SCOPED_FREE char *path = text_format("%s/%s", owner, name);

    for (int attempt = 1;; attempt++) {
        SCOPED_FD int group = open_group(sandboxes, path);

        if (group >= 0 && set_limits(group, &size) == 0 &&
            (process ? write_number(group, "cgroup.procs", (uint64_t)process)
                     : move_all(from, group)) == 0)
            return 0;
        if ((errno != ENOENT && errno != ENODEV) || attempt == ATTEMPTS_MAX)
            return -1;
        SCOPED_FD int parent = open_group(sandboxes, owner);
        if ((parent < 0 || enable_controllers(parent) < 0) && errno != ENOENT && errno != ENODEV)
            return -1;
    }
}

static int fill_own_group(json_object *spec, pid_t process, int from, struct error *err)
{
    if (fill_group(json_get_text(spec, "key_id"), json_get_text(spec, "id"), spec_part(spec, "vm"),
                   process, from) < 0)
        return fail_errno(err, "cannot put the sandbox in its cgroup");
    return 0;
}

/* A new supervisor starts nothing until it is told to boot, so all its children will follow it. */
int cgroups_spawn_pooled(struct supervisor_handle *supervisor, json_object *vm, struct error *err)
{
    if (supervisor_spawn(supervisor, err) < 0)
        return -1;
    SCOPED_FREE char *name = text_format("%d", supervisor->process.pid);
    if (sandboxes >= 0 && fill_group(POOL, name, vm, supervisor->process.pid, -1) < 0)
        return fail_errno(err, "cannot put a pooled VM in its cgroup");
    return 0;
}

int cgroups_assign(struct supervisor_handle *supervisor, json_object *spec, struct error *err)
{
    if (sandboxes < 0)
        return 0;
    if (!supervisor->booted)
        return supervisor_spawn(supervisor, err) < 0
                   ? -1
                   : fill_own_group(spec, supervisor->process.pid, -1, err);

    struct move *move = memory_new(1, sizeof(*move));
    *move = (struct move){.supervisor = supervisor->process.pid,
                          .spec = json_new_object(),
                          .due = clock_now() + MOVE_DELAY};
    json_set_text(move->spec, "key_id", json_get_text(spec, "key_id"));
    json_set_text(move->spec, "id", json_get_text(spec, "id"));
    json_set(move->spec, "vm", json_copy(spec_part(spec, "vm")));
    HOLD(&mutex);
    TAILQ_INSERT_TAIL(&moves, move, link);
    return 0;
}

static struct move *take_due_move(void)
{
    HOLD(&mutex);
    struct move *first = TAILQ_FIRST(&moves);

    if (!first || first->due > clock_now())
        return NULL;
    TAILQ_REMOVE(&moves, first, link);
    return first;
}

static void carry_out(const struct move *move)
{
    SCOPED_FREE char *path = text_format(POOL "/%d", move->supervisor);
    SCOPED_FD int from = openat(sandboxes, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    char first[8];
    struct error err;

    if (fd_read_text(from, "cgroup.procs", first, sizeof(first)) > 0 &&
        fill_own_group(move->spec, 0, from, &err) < 0)
        log_failure("cgroup_failed", &err);
}

/* The kernel refuses to remove a cgroup that has a process or a child. */
static void remove_below(int parent, const char *name, int depth)
{
    const int folder = openat(parent, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *listing = folder < 0 ? NULL : fdopendir(folder);

    if (!listing)
        return;
    /* cppcheck-suppress readdirCalled ; the stream is not shared */
    for (const struct dirent *found; (found = readdir(listing));) {
        if (found->d_type != DT_DIR || found->d_name[0] == '.')
            continue;
        if (depth > 1)
            remove_below(folder, found->d_name, depth - 1);
        unlinkat(folder, found->d_name, AT_REMOVEDIR);
    }
    closedir(listing);
}

void cgroups_remove_empty(void)
{
    if (sandboxes >= 0)
        remove_below(sandboxes, ".", 2);
}

static _Noreturn void *keeper_main(void *unused)
{
    (void)unused;
    for (int64_t remove_at = 0;; poll(NULL, 0, TICK_MS)) {
        for (struct move *move; (move = take_due_move()); free(move)) {
            carry_out(move);
            json_release(&move->spec);
        }
        if (clock_now() >= remove_at) {
            cgroups_remove_empty();
            remove_at = clock_now() + REMOVE_INTERVAL;
        }
    }
}

int cgroups_start(struct error *err)
{
    return sandboxes < 0 ? 0 : thread_start(keeper_main, NULL, err);
}
