/*
 * The file has two slots, which are overwritten in turn, so that an interrupted write damages
 * only the older one. Each is a line of text, padded with spaces:
 *
 *   VERSION GENERATION BOOT_ID WRITTEN_SEQ WRITTEN_HASH SYNCED_SEQ SYNCED_HASH CHECKSUM
 *
 * The checksum is not keyed: whoever could forge the file could also remove it.
 */
#include "vmm/audit/head.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/pathname.h"
#include "vmm/base/paths.h"
#include "vmm/base/reserve.h"

#define HEADS_FOLDER "audit-heads"
#define HEAD_VERSION 1
#define SLOT_SIZE 512 /* a sector, which a disk writes whole or not at all */
#define NOTHING "-"

static char boot_id[HEAD_BOOT_ID_SIZE];

static void read_boot_id(void)
{
    if (fd_read_text(AT_FDCWD, "/proc/sys/kernel/random/boot_id", boot_id, sizeof(boot_id)) <= 0)
        memcpy(boot_id, NOTHING, sizeof(NOTHING));
}

static const char *this_boot(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, read_boot_id);
    return boot_id;
}

int head_locate(const char *log, char path[PATH_MAX], struct error *err)
{
    char state[PATH_MAX];
    char resolved[PATH_MAX];

    if (paths_state(state, err) < 0)
        return -1;
    /* A log inside the state folder is identified by its relative path, so it keeps its head when
     * that folder is moved or restored. */
    if (pathname_resolve(state, resolved) && pathname_is_within(log, resolved)) {
        log += strlen(resolved);
        log += *log == '/';
    }
    if (snprintf(path, PATH_MAX, "%s/" HEADS_FOLDER "/%s", state,
                 sha256_of(log, strlen(log)).hex) >= PATH_MAX)
        return fail(err, ERROR_AUDIT_ERROR, "the state folder's path is too long");
    return 0;
}

static const char *hash_text(const struct head_mark *mark)
{
    return mark->sequence > 0 ? mark->hash : NOTHING;
}

static void format_slot(const struct head *head, char slot[SLOT_SIZE])
{
    size_t size = (size_t)snprintf(
        slot, SLOT_SIZE, "%d %" PRIu64 " %s %" PRIu64 " %s %" PRIu64 " %s ", HEAD_VERSION,
        head->generation, head->boot_id, head->written.sequence, hash_text(&head->written),
        head->synced.sequence, hash_text(&head->synced));

    memset(slot + size, ' ', SLOT_SIZE - size);
    memcpy(slot + size, sha256_of(slot, size).hex, SEAL_HASH_DIGITS);
    slot[SLOT_SIZE - 1] = '\n';
}

static void take_word(char **rest, char *word, size_t size)
{
    const char *found = strsep(rest, " ");

    snprintf(word, size, "%s", found ? found : "");
}

static uint64_t take_number(char **rest)
{
    char digits[24];

    take_word(rest, digits, sizeof(digits));
    return strtoull(digits, NULL, 10);
}

/* A slot is valid if formatting what was parsed gives the same bytes, checksum included. */
static bool parse_slot(const char slot[SLOT_SIZE], struct head *head)
{
    char text[SLOT_SIZE + 1] = "";
    char *rest = memcpy(text, slot, SLOT_SIZE);

    take_number(&rest);
    head->generation = take_number(&rest);
    take_word(&rest, head->boot_id, sizeof(head->boot_id));
    head->written.sequence = take_number(&rest);
    take_word(&rest, head->written.hash, sizeof(head->written.hash));
    head->synced.sequence = take_number(&rest);
    take_word(&rest, head->synced.hash, sizeof(head->synced.hash));
    format_slot(head, text);
    return !memcmp(text, slot, SLOT_SIZE);
}

int head_read(const char *path, struct head *head, struct error *err)
{
    char slots[2][SLOT_SIZE] = {0};
    SCOPED_FD int fd = open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);

    *head = (struct head){0};
    if (fd < 0 && errno == ENOENT)
        return 0;
    if (fd < 0 || fd_read_full(fd, slots, sizeof(slots)) < 0)
        return fail_errno(err, "cannot read its head %s", path);
    for (size_t i = 0; i < ARRAY_LEN(slots); i++) {
        struct head found = {0};
        if (parse_slot(slots[i], &found) && found.generation > head->generation)
            *head = found;
    }
    /* If the first slot lacks its final newline, the first write was interrupted or lost in a power
     * cut. That counts as no head. */
    if (head->generation > 0 || slots[0][SLOT_SIZE - 1] == '\0')
        return 0;
    return fail(err, ERROR_AUDIT_ERROR,
                "its head %s is damaged, or from a later mayfly: remove that file to go on from "
                "the log's present end",
                path);
}

static int write_slot(const char *path, const struct head *head)
{
    const int flags = O_WRONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC;
    SCOPED_FD int fd = open(path, flags);
    struct error ignored;
    char slot[SLOT_SIZE];

    if (fd < 0 && errno == ENOENT) {
        errno = EPERM; /* paths_open_state() sets no errno if it refuses the folder */
        SCOPED_FD int folder = paths_open_state(HEADS_FOLDER, &ignored);
        fd = folder < 0 ? -1 : open(path, flags | O_CREAT, 0600);
    }
    format_slot(head, slot);
    return fd < 0 ? -1
                  : fd_write_at(fd, slot, sizeof(slot), (head->generation - 1) % 2 * SLOT_SIZE);
}

int head_write(const char *path, struct head *head, struct error *err)
{
    struct head next = *head;

    next.generation++;
    memcpy(next.boot_id, this_boot(), sizeof(next.boot_id));
    while (write_slot(path, &next) < 0) {
        if (!reserve_release(RESERVE_FOR_RECORDS))
            return fail_errno(err, "cannot write its head %s", path);
    }
    *head = next;
    return 0;
}

int head_remove(const char *path, struct error *err)
{
    char folder[PATH_MAX];

    if (unlink(path) < 0)
        return errno == ENOENT ? 0 : fail_errno(err, "cannot remove its head %s", path);
    snprintf(folder, sizeof(folder), "%.*s", (int)(strrchr(path, '/') - path), path);
    SCOPED_FD int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0 || (fsync(fd) < 0 && errno != EINVAL))
        return fail_errno(err, "cannot sync %s", folder);
    return 0;
}

struct head_mark head_mark_of(const struct seal *seal)
{
    struct head_mark mark = {.sequence = seal->sequence};

    memcpy(mark.hash, seal->hash, sizeof(mark.hash));
    return mark;
}

struct head_mark head_required(const struct head *head)
{
    const bool same_boot = !strcmp(head->boot_id, this_boot()) && strcmp(boot_id, NOTHING) != 0;

    return same_boot ? head->written : head->synced;
}
