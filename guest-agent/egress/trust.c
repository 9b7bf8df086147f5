#include "guest-agent/egress/trust.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <unistd.h>

#include "guest-agent/egress/nss_store.h"
#include "guest-agent/egress/trust_edit.h"
#include "guest-agent/egress/trust_stores.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"

/* The process that keeps the stores up to date holds this. */
#define LOCK_FILE RELAY_FOLDER "/trust.lock"
/* The CA alone. It outlasts the relay, so that a build's copies of it can be found. */
#define CA_FILE RELAY_FOLDER "/own-ca"
/* While a package manager works, the stores are scanned no more often than this. */
#define SCAN_INTERVAL_MS 20

static int create_file(const char *path)
{
    return open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);
}

static int write_file(const char *path, const char *text, struct error *err)
{
    SCOPED_FD int file = create_file(path);

    if (file < 0 || fd_write_all(file, text, strlen(text)) < 0)
        return fail_errno(err, "cannot write %s", path);
    return 0;
}

/* A write to a store signals SIGIO to the holder of its lease, which is let go in any case. */
static int remove_everything(struct error *err)
{
    signal(SIGIO, SIG_IGN);
    unlink(TRUST_NSS_STORE);
    unlink(TRUST_FIRST);
    (void)!truncate(RELAY_BUNDLE, 0);
    return trust_edit_undo(err) < 0 ? -1 : trust_stores_regenerate(err);
}

static int clean_copies(int changes, struct error *err)
{
    SCOPED_BUFFER struct buffer text = {0};

    if (buffer_read_file(&text, CA_FILE, MIB, err) < 0)
        return -1;
    SCOPED(certificates_free) struct certificates ca = certificates_parse(text.data ?: "", "");
    return ca.count > 0 ? trust_edit_clean_copies(changes, &ca.items[0], err) : 0;
}

int trust_withdraw(int changes, struct error *err)
{
    SCOPED_FD int lock = open(LOCK_FILE, O_RDWR | O_CLOEXEC);
    struct flock holder = {.l_type = F_WRLCK};

    if (lock >= 0 && fcntl(lock, F_GETLK, &holder) == 0 && holder.l_type != F_UNLCK) {
        kill(holder.l_pid, SIGTERM);
        kill(holder.l_pid, SIGCONT);
    }
    if (lock >= 0 && fcntl(lock, F_SETLKW, &(struct flock){.l_type = F_WRLCK}) < 0)
        return fail_errno(err, "cannot lock " LOCK_FILE);
    /* Most VMs never had the CA. */
    if (lock < 0 && access(RELAY_BUNDLE, F_OK) < 0 && access(TRUST_JOURNAL, F_OK) < 0)
        return 0;
    if (remove_everything(err) < 0)
        return -1;
    return changes < 0 ? 0 : clean_copies(changes, err);
}

static void write_own_stores(const struct certificates *certificates)
{
    struct error ignored;

    mkdir(TRUST_NSS_FOLDER, 0755);
    SCOPED_FD int database = create_file(TRUST_NSS_STORE);
    if (nss_store_write(database, certificates) < 0)
        unlink(TRUST_NSS_STORE);
    (void)write_file(TRUST_FIRST, certificates->items[0].pem.data, &ignored);
}

/* This is a process of its own, so that killing the relay never leaves a store half written. It
 * closes `ready` once the stores that exist now have been edited. */
static _Noreturn void keep(const struct certificates *certificates, pid_t parent, int ready)
{
    char events[16 * KIB];
    struct error ignored;
    sigset_t stop;

    sigemptyset(&stop);
    sigaddset(&stop, SIGTERM);
    sigprocmask(SIG_BLOCK, &stop, NULL);
    dup2(ready, STDIN_FILENO);
    close_range(STDERR_FILENO + 1, ~0U, 0);
    struct pollfd waits[] = {{signalfd(-1, &stop, SFD_CLOEXEC), POLLIN, 0},
                             {inotify_init1(IN_NONBLOCK | IN_CLOEXEC), POLLIN, 0}};
    const int lock = open(LOCK_FILE, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (prctl(PR_SET_PDEATHSIG, SIGTERM, 0, 0, 0) < 0 || getppid() != parent || waits[0].fd < 0 ||
        lock < 0 || fcntl(lock, F_SETLKW, &(struct flock){.l_type = F_WRLCK}) < 0)
        _exit(1);

    write_own_stores(certificates);
    trust_stores_add(certificates, waits[1].fd);
    dup2(STDOUT_FILENO, STDIN_FILENO);
    while (poll(waits, 2, -1) >= 0 && poll(waits, 1, SCAN_INTERVAL_MS) == 0) {
        while (read(waits[1].fd, events, sizeof(events)) > 0)
            continue;
        trust_stores_add(certificates, waits[1].fd);
    }
    _exit(remove_everything(&ignored) < 0 ? 1 : 0);
}

static int start_keeper(const struct certificates *certificates, struct error *err)
{
    const pid_t parent = getpid();
    int ends[2];

    if (pipe2(ends, O_CLOEXEC) < 0)
        return fail_errno(err, "cannot add to the guest's trust stores");
    SCOPED_FD int ready = ends[0];
    const pid_t pid = fork();
    if (pid == 0)
        keep(certificates, parent, ends[1]);
    close(ends[1]);
    return pid < 0 || read(ready, &(char){0}, 1) < 0
               ? fail_errno(err, "cannot add to the guest's trust stores")
               : 0;
}

int trust_install(const char *bundle, bool intercepts, struct error *err)
{
    SCOPED_BUFFER struct buffer known = {0};

    umask(022);
    if (trust_withdraw(-1, err) < 0)
        return -1;
    if (mkdir(RELAY_FOLDER, 0755) < 0 && errno != EEXIST)
        return fail_errno(err, "cannot make " RELAY_FOLDER);
    const char *last_line = strstr(bundle, "-----END") ?: bundle;
    SCOPED_FREE char *ca = text_copy_n(bundle, (size_t)(strchrnul(last_line, '\n') - bundle) +
                                                   !!strchr(last_line, '\n'));
    if (write_file(CA_FILE, ca, err) < 0 || write_file(RELAY_BUNDLE, bundle, err) < 0 ||
        write_file(RELAY_APT_CONFIG, "Acquire::https::CAInfo \"" RELAY_BUNDLE "\";\n", err) < 0)
        return -1;
    trust_stores_read_system(&known);
    SCOPED(certificates_free)
    struct certificates missing = certificates_parse(intercepts ? bundle : strstr(bundle, "-----END") ?: "", known.data ?: "");
    buffer_free(&known);
    return missing.count > 0 ? start_keeper(&missing, err) : 0;
}
