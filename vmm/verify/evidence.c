/* Evidence that the host gathers itself, without trusting a guest: digests, listings, the log. */
#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/audit/reader.h"
#include "vmm/base/fd.h"
#include "vmm/base/pathname.h"
#include "vmm/verify/values.h"
#include "vmm/verify/verify_run.h"

static int open_regular(const char *path, struct stat *info)
{
    if (stat(path, info) < 0)
        return -1;
    errno = S_ISDIR(info->st_mode) ? EISDIR : EINVAL;
    return S_ISREG(info->st_mode) ? open(path, O_RDONLY | O_CLOEXEC) : -1;
}

int digest_file(const char *path, struct sha256_digest *digest, struct error *err)
{
    struct stat info;
    struct sha256 hash;
    char chunk[64 * KIB];
    ssize_t count = -1;
    SCOPED_FD int fd = open_regular(path, &info);

    sha256_begin(&hash);
    while (fd >= 0 && (count = read(fd, chunk, sizeof(chunk))) > 0)
        sha256_add(&hash, chunk, (size_t)count);
    if (count < 0)
        return fail_errno(err, "cannot read %s as a file", path);
    *digest = sha256_end(&hash);
    return 0;
}

/* Skips pages of zeros, because on tmpfs a hole becomes such a page when a clone reads it. */
static int hash_pages(struct sha256 *hash, int fd, off_t start, off_t end)
{
    static const char zeros[4 * KIB];
    char page[sizeof(zeros)];

    for (ssize_t count; start < end; start += count) {
        count = pread(fd, page, sizeof(page), start);
        if (count <= 0)
            return -1;
        if (memcmp(page, zeros, (size_t)count) == 0)
            continue;
        sha256_add(hash, &start, sizeof(start));
        sha256_add(hash, page, (size_t)count);
    }
    return 0;
}

/* Templates are fingerprinted by content, because each use updates their modification time. They
 * are mostly holes, which are skipped. */
json_object *fingerprint_file(const char *path, bool with_content)
{
    struct stat info;
    struct sha256 hash;
    SCOPED_FD int fd = open_regular(path, &info);

    if (fd < 0)
        return NULL;
    if (!with_content)
        return new_text("%jd bytes, written %jd.%09ld", (intmax_t)info.st_size,
                        (intmax_t)info.st_mtim.tv_sec, info.st_mtim.tv_nsec);
    sha256_begin(&hash);
    /* cppcheck-suppress invalidFunctionArg ; it knows only the three of POSIX */
    for (off_t start, end = 0; (start = lseek(fd, end, SEEK_DATA)) >= 0;) {
        /* cppcheck-suppress invalidFunctionArg ; it knows only the three of POSIX */
        end = lseek(fd, start, SEEK_HOLE);
        if (end <= start || hash_pages(&hash, fd, start, end) < 0)
            return NULL;
    }
    return new_text("%jd bytes, %s", (intmax_t)info.st_size, sha256_end(&hash).hex);
}

json_object *fingerprint_policy(const char *path)
{
    struct error ignored;
    SCOPED_POLICY struct policy *policy = policy_load(path, &ignored);

    return policy ? new_text("%s", policy->hash.hex) : NULL;
}

/* Like a copy, this follows `source` if it is a symlink, but no symlink below it. */
bool copy_includes(const char *source, const char *path)
{
    char resolved[PATH_MAX];
    struct stat wanted;
    bool found = pathname_resolve(source, resolved) && pathname_is_within(path, resolved);

    if (found || stat(path, &wanted) < 0)
        return found;
    char *const *roots = (char *const *)WORDS(source);
    /* cppcheck-suppress nullPointer ; no comparison leaves the order as it is */
    FTS *walk = fts_open(roots, FTS_PHYSICAL | FTS_COMFOLLOW | FTS_NOCHDIR, NULL);
    for (const FTSENT *entry; walk && !found && (entry = fts_read(walk));)
        found = entry->fts_info == FTS_F && entry->fts_statp->st_dev == wanted.st_dev &&
                entry->fts_statp->st_ino == wanted.st_ino;
    if (walk)
        fts_close(walk);
    return found;
}

json_object *verify_run_list_files(struct verify_run *verify, const char *below)
{
    json_object *files = json_new_object();
    char *const *roots = (char *const *)WORDS(verify_run_path(verify, below));
    /* cppcheck-suppress nullPointer ; no comparison leaves the order as it is */
    FTS *walk = fts_open(roots, FTS_PHYSICAL | FTS_NOCHDIR, NULL);

    for (const FTSENT *entry; walk && (entry = fts_read(walk));) {
        if (entry->fts_level > 0 && entry->fts_info != FTS_D && entry->fts_info != FTS_DP)
            json_set_flag(files, entry->fts_path, true);
    }
    if (walk)
        fts_close(walk);
    return files;
}

/* Returns 1, 0, or -1 with errno. Holes are passed over. */
static int file_holds(int fd, const struct token *token)
{
    char chunk[256 * KIB];

    /* cppcheck-suppress invalidFunctionArg ; it knows only the three of POSIX */
    for (off_t at = 0; (at = lseek(fd, at, SEEK_DATA)) >= 0;
         at += (off_t)(sizeof(chunk) - TOKEN_LENGTH)) {
        const ssize_t count = pread(fd, chunk, sizeof(chunk), at);

        if (count < 0 || memmem(chunk, (size_t)count, token->text, TOKEN_LENGTH))
            return count < 0 ? -1 : 1;
    }
    return errno == ENXIO ? 0 : -1;
}

static bool is_file(int fd, const struct stat *other)
{
    struct stat info;

    return fstat(fd, &info) == 0 && info.st_dev == other->st_dev && info.st_ino == other->st_ino;
}

static bool is_part_of(const struct image *image, const struct stat *file)
{
    for (size_t i = 0; i < layer_files_count(image->layers); i++) {
        if (is_file(image->layers->fds[i], file))
            return true;
    }
    return is_file(image->root, file);
}

/* A sandbox's folder has links to the image, which is large and older than any token. */
json_object *verify_run_find_token(struct verify_run *verify, const struct token *token,
                                   struct error *err)
{
    SCOPED_JSON json_object *files = verify_run_list_files(verify, ".");
    SCOPED_JSON json_object *holders = json_new_array();
    struct stat info;

    json_object_object_foreach (files, path, listed) {
        (void)listed;
        if (pathname_is_within(path, verify_run_path(verify, "./" GRANTED)) ||
            lstat(path, &info) < 0 || !S_ISREG(info.st_mode) || is_part_of(&verify->image, &info))
            continue;
        SCOPED_FD int fd = open(path, O_RDONLY | O_CLOEXEC);
        const int holds = fd < 0 ? -1 : file_holds(fd, token);
        if (holds < 0 && errno != ENOENT) {
            error_set_errno(err, "cannot search %s", path);
            return NULL;
        }
        if (holds > 0)
            json_append_text(holders, path + strlen(verify_run_path(verify, "./")));
    }
    return TAKE(holders);
}

/* A line that does not parse is no error here. The check "audit.chain" reports it. */
static int keep_record(void *records, const struct audit_line *line, struct error *err)
{
    json_append(records, json_parse_object(line->text, line->size, err));
    return 0;
}

json_object *audit_read_all(const char *log, struct error *err)
{
    SCOPED_JSON json_object *records = json_new_array();

    return audit_read(log, keep_record, records, err) < 0 ? NULL : TAKE(records);
}

json_object *verify_run_read_audit(struct verify_run *verify, struct error *err)
{
    return audit_read_all(verify_run_path(verify, AUDIT_LOG), err);
}

json_object *audit_find(json_object *records, const char *task, const char *event)
{
    json_object *found = NULL;

    EACH_ITEM (record, records) {
        if (text_equals(record, "task", task) && text_equals(record, "event", event))
            found = record;
    }
    return found;
}
