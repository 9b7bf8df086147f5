/* The kernel's settings, its randomness and its clock. */
#include <fcntl.h>
#include <linux/random.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "guest-agent/boot/boot.h"
#include "vmm/base/clock.h"
#include "vmm/base/fd.h"

/* Some programs visit every descriptor up to the soft limit, so it stays well below the hard. */
#define OPEN_FILES_SOFT (1 << 16)
#define OPEN_FILES_HARD (1 << 20)

#define BOOT_ID_COVER "/dev/.boot_id"
#define SPARE_PROC "/dev/.proc"

/* The kernel scales some of these to memory, which leaves a small VM far below a usual host. */
static const struct {
    const char *name;
    const char *value;
} settings[] = {
    /* A large allocation succeeds, as on a larger host, and using it is what runs out of memory. */
    {"vm/overcommit_memory", "1"},
    /* Printing these takes the VM seconds, and the agent reports the events to the host anyway. */
    {"vm/oom_dump_tasks", "0"},
    {"debug/exception-trace", "0"},
    /* These would wake an idle VM three times a second, and every waking costs its host. */
    {"vm/compaction_proactiveness", "0"},
    {"vm/stat_interval", "120"},
    {"fs/file-max", "9223372036854775807"},
    {"fs/inotify/max_user_watches", "524288"},
    {"kernel/threads-max", "65536"},
    {"kernel/pid_max", "131072"},
    {"net/ipv4/ip_unprivileged_port_start", "0"},
    {"net/ipv4/ping_group_range", "0 2147483647"},
};

/* Held open, since a command may remove /dev/urandom. */
static int random_device = -1;

static int apply_settings(struct error *err)
{
    SCOPED_FD int folder = open("/proc/sys", O_PATH | O_CLOEXEC);

    for (size_t i = 0; i < ARRAY_LEN(settings); i++) {
        if (fd_write_text(folder, settings[i].name, settings[i].value) < 0)
            return fail_errno(err, "cannot set %s", settings[i].name);
    }
    return 0;
}

int boot_configure(struct error *err)
{
    const struct rlimit files = {OPEN_FILES_SOFT, OPEN_FILES_HARD};
    const struct rlimit unlimited = {RLIM_INFINITY, RLIM_INFINITY};

    if (sethostname(GUEST_HOSTNAME, strlen(GUEST_HOSTNAME)) < 0)
        return fail_errno(err, "cannot set the host name");
    if (setrlimit(RLIMIT_NOFILE, &files) < 0 || setrlimit(RLIMIT_NPROC, &unlimited) < 0)
        return fail_errno(err, "cannot raise the resource limits");
    random_device = open("/dev/urandom", O_RDONLY | O_CLOEXEC);
    if (random_device < 0)
        return fail_errno(err, "cannot open /dev/urandom");
    return apply_settings(err);
}

/*
 * The kernel generates boot_id once, so a restored VM would keep the old one. A file with a new id
 * is therefore mounted over it. A user namespace may mount /proc only if some mount of it has
 * nothing covered, which is what SPARE_PROC is for. If a command has removed these paths, the id is
 * not renewed.
 */
static void renew_boot_id(void)
{
    static int cover = -1;
    char id[64];
    const ssize_t length = fd_read_text(AT_FDCWD, "/proc/sys/kernel/random/uuid", id, sizeof(id));

    if (cover < 0) {
        cover = open(BOOT_ID_COVER, O_WRONLY | O_CREAT | O_CLOEXEC, 0444);
        mkdir(SPARE_PROC, 0555);
        mount("proc", SPARE_PROC, "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL);
        mount(BOOT_ID_COVER, "/proc/sys/kernel/random/boot_id", NULL, MS_BIND, NULL);
    }
    if (length > 0)
        (void)!fd_write_at(cover, id, (size_t)length, 0);
}

int boot_greet(const struct hello *hello, struct error *err)
{
    static bool seeded;
    const struct timespec now = {hello->time / SECOND, hello->time % SECOND};
    struct {
        int bits;
        int size;
        unsigned char bytes[sizeof(hello->entropy)];
    } pool = {.bits = 8 * sizeof(pool.bytes), .size = sizeof(pool.bytes)};

    memcpy(pool.bytes, hello->entropy, sizeof(pool.bytes));
    /* Added entropy alone would not reach the generator until its next timed reseed. */
    if (ioctl(random_device, RNDADDENTROPY, &pool) < 0 || ioctl(random_device, RNDRESEEDCRNG) < 0)
        return fail_errno(err, "cannot reseed the guest's kernel");
    if (clock_settime(CLOCK_REALTIME, &now) < 0)
        return fail_errno(err, "cannot set the guest's clock");
    if (seeded)
        renew_boot_id();
    seeded = true;
    return 0;
}
