#include "vmm/server/api/e2b/templates/uploads.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/random.h"
#include "vmm/base/room.h"
#include "vmm/base/units.h"
#include "vmm/server/api/e2b/templates/cache_folder.h"
#include "vmm/server/api/e2b/templates/store.h"
#include "vmm/server/usage.h"

#define FOLDER "uploads"
#define HASH_DIGITS 64
#define COUNT_MAX 2048
/* An archive that a client was told is present stays this long, for the build that follows. */
#define GRACE_TIME (600 * SECOND)
#define CHUNK_SIZE (256 * KIB)

int uploads_check_hash(const char *hash, struct error *err)
{
    if (hash && strlen(hash) == HASH_DIGITS && strspn(hash, "0123456789abcdef") == HASH_DIGITS)
        return 0;
    return fail(err, ERROR_BAD_REQUEST, "a hash of files must be %d lower-case hex digits",
                HASH_DIGITS);
}

int uploads_open(const struct tenant *tenant, const char *hash, struct error *err)
{
    SCOPED_FD int folder = template_folder(tenant, FOLDER, err);
    SCOPED_FD int archive = folder < 0 ? -1 : openat(folder, hash, O_RDONLY | O_CLOEXEC);

    if (folder < 0)
        return -1;
    if (archive < 0 && errno == ENOENT)
        return fail(err, ERROR_NOT_FOUND,
                    "its files were not uploaded, or have made room for others: build again");
    if (archive < 0 || flock(archive, LOCK_SH) < 0 || futimens(archive, NULL) < 0)
        return fail_errno(err, "cannot open the uploaded files");
    return fd_take(&archive);
}

void uploads_release(int *archive)
{
    const struct timespec earlier = {.tv_sec = (calendar_now() - GRACE_TIME) / SECOND - 1};

    if (*archive >= 0)
        futimens(*archive, (const struct timespec[]){earlier, earlier});
    fd_close(archive);
}

/* Makes a file of the whole size, so that uploads which arrive together count one another. The
 * `replaced` bytes of an earlier copy do not count. */
static int reserve(const struct tenant *tenant, int folder, const char *name, uint64_t size,
                   uint64_t replaced, struct error *err)
{
    SCOPED_TEMPLATE_STORE struct template_store lock = TEMPLATE_STORE_NONE;
    const uint64_t max = template_limits(tenant->policy).max_size / 2;

    if (size > max)
        return fail(err, ERROR_TOO_LARGE,
                    "an upload is over %s, which is half of sessions.templates.max_size",
                    units_format_size(max).text);
    if (usage_check_disk(tenant, err) < 0 || template_store_open(&lock, tenant, true, err) < 0)
        return -1;
    const struct cache_usage limit = {max - size + replaced, COUNT_MAX - 1};
    const struct cache_usage left = cache_folder_trim(folder, limit, calendar_now() - GRACE_TIME);
    if (left.size > limit.size || left.count > limit.count)
        return fail(err, ERROR_QUOTA_EXCEEDED,
                    "the uploads that this key's builds still need would be over %d files, or over "
                    "%s, which is half of sessions.templates.max_size",
                    COUNT_MAX, units_format_size(max).text);
    SCOPED_FD int file = openat(folder, name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (file < 0 || flock(file, LOCK_SH) < 0 || ftruncate(file, (off_t)size) < 0)
        return fail_state_write(err, "cannot keep the upload");
    return fd_take(&file);
}

static int write_body(struct exchange *x, int file, struct sha256_digest *digest, struct error *err)
{
    SCOPED_FREE char *chunk = memory_new(CHUNK_SIZE, 1);
    struct sha256 hash;
    uint64_t size = 0;
    ssize_t count;

    sha256_begin(&hash);
    for (; (count = exchange_read(x, chunk, CHUNK_SIZE, err)) > 0; size += (uint64_t)count) {
        sha256_add(&hash, chunk, (size_t)count);
        if (room_write_at(file, chunk, (size_t)count, size, size) < 0)
            return fail_state_write(err, "cannot keep the upload");
    }
    *digest = sha256_end(&hash);
    if (count < 0)
        return -1;
    return fdatasync(file) < 0 ? fail_state_write(err, "cannot keep the upload") : 0;
}

/* What a killed server leaves under the first name is dropped like any other old file. */
int uploads_receive(const struct tenant *tenant, const char *hash, struct exchange *x,
                    struct sha256_digest *digest, struct error *err)
{
    const uint64_t size = exchange_body_size(x);
    struct stat replaced = {0};
    char draft[33];

    if (size == EXCHANGE_SIZE_UNKNOWN)
        return fail(err, ERROR_BAD_REQUEST, "an upload needs a Content-Length");
    SCOPED_FD int folder = template_folder(tenant, FOLDER, err);
    if (folder < 0)
        return -1;
    random_hex(draft, sizeof(draft) - 1);
    exchange_pass_body(x);
    SCOPED_FD int earlier = uploads_open(tenant, hash, err);
    if (earlier >= 0 && fstat(earlier, &replaced) < 0)
        return fail_errno(err, "cannot examine the uploaded files");
    SCOPED_FD int file = reserve(tenant, folder, draft, size, (uint64_t)replaced.st_size, err);
    /* Otherwise a stalled upload would keep a copy that another has replaced, and none counts. */
    fd_close(&earlier);
    int status = file < 0 ? -1 : write_body(x, file, digest, err);
    if (status == 0 && renameat(folder, draft, folder, hash) < 0)
        status = fail_state_write(err, "cannot keep the upload");
    if (status < 0)
        unlinkat(folder, draft, 0);
    return status;
}

static uint64_t trim(const struct tenant *tenant, int64_t before)
{
    struct error ignored;
    SCOPED_FD int folder = template_folder(tenant, FOLDER, &ignored);

    return cache_folder_trim(folder, (struct cache_usage){0}, before).size;
}

uint64_t uploads_size(const struct tenant *tenant)
{
    return trim(tenant, INT64_MIN);
}

void uploads_clear(const struct tenant *tenant)
{
    trim(tenant, INT64_MAX);
}
