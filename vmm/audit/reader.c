#include "vmm/audit/reader.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <zlib.h>

#include "vmm/audit/archive.h"
#include "vmm/audit/audit.h"
#include "vmm/audit/live.h"
#include "vmm/base/fd.h"

struct reading {
    audit_visitor *visit;
    void *context;
    struct audit_line line;
    struct buffer text;
};

static int deliver(struct reading *reading, bool ended, struct error *err)
{
    reading->line.text = reading->text.data;
    reading->line.size = reading->text.size;
    reading->line.ended = ended;
    reading->line.number++;
    reading->text.size = 0;
    return reading->visit(reading->context, &reading->line, err);
}

static int split(struct reading *reading, const char *data, size_t size, struct error *err)
{
    for (const char *end = data + size; data < end;) {
        const char *newline = memchr(data, '\n', (size_t)(end - data));
        buffer_append(&reading->text, data, (size_t)((newline ? newline : end) - data));
        if (reading->text.size > AUDIT_LINE_MAX)
            return fail(err, ERROR_AUDIT_ERROR, "%s: line %" PRIu64 " is longer than any record",
                        reading->line.file, reading->line.number + 1);
        if (!newline)
            break;
        if (deliver(reading, true, err) < 0)
            return -1;
        data = newline + 1;
    }
    return 0;
}

static int read_stream(struct reading *reading, gzFile in, uint64_t limit, struct error *err)
{
    char chunk[16 * KIB];
    int count;
    int fault;

    if (!gzdirect(in))
        limit = UINT64_MAX;
    while ((count = gzread(in, chunk, (unsigned)MIN(limit, sizeof(chunk)))) > 0) {
        if (split(reading, chunk, (size_t)count, err) < 0)
            return -1;
        limit -= (uint64_t)count;
    }
    gzerror(in, &fault);
    if (fault != Z_OK)
        return fail(err, ERROR_AUDIT_ERROR, "%s: line %" PRIu64 " cannot be read: %s",
                    reading->line.file, reading->line.number + 1,
                    fault == Z_ERRNO ? "an I/O error" : "the compressed data is cut or damaged");
    return reading->text.size > 0 ? deliver(reading, false, err) : 0;
}

/* Takes the descriptor. Of a plain file, only the first `limit` bytes are read. */
static int read_file(struct reading *reading, int fd, const char *name, uint64_t limit,
                     struct error *err)
{
    gzFile in = gzdopen(fd, "rb");

    if (!in) {
        fd_close(&fd);
        return fail_errno(err, "cannot read %s", name);
    }
    reading->line = (struct audit_line){.file = name};
    int status = read_stream(reading, in, limit, err);
    gzclose(in);
    buffer_free(&reading->text);
    return status;
}

int audit_read_archive(int fd, const char *name, audit_visitor *visit, void *context,
                       struct error *err)
{
    return audit_read_part(fd, name, UINT64_MAX, visit, context, err);
}

int audit_read_part(int fd, const char *name, uint64_t size, audit_visitor *visit, void *context,
                    struct error *err)
{
    struct reading reading = {.visit = visit, .context = context};

    return read_file(&reading, fd, name, size, err);
}

int audit_read(const char *path, audit_visitor *visit, void *context, struct error *err)
{
    return audit_read_from(path, 0, visit, context, err);
}

int audit_read_from(const char *path, uint64_t first, audit_visitor *visit, void *context,
                    struct error *err)
{
    SCOPED_ARCHIVES struct archives archives = {0};
    SCOPED_FD int live = -1;
    struct reading reading = {.visit = visit, .context = context};
    uint64_t size;

    if (live_lock(&live, path, O_RDONLY, &size, err) < 0 ||
        archives_list(&archives, path, live, err) < 0)
        return fail_within(err, "the audit log %s", path);
    live_unlock(live);
    for (size_t i = 0; i < archives.count; i++) {
        struct archive_path name;
        if (archives.ends[i] < first)
            continue;
        int fd = archive_open(archives.log, archives.ends[i], &name);
        if (fd < 0 && errno == ENOENT) {
            error_set(err, ERROR_AUDIT_ERROR,
                      "%s was removed while the log was being read: try again", name.text);
            return AUDIT_READ_FILE_GONE;
        }
        if (fd < 0)
            return fail_errno(err, "cannot open %s", name.text);
        if (read_file(&reading, fd, name.text, UINT64_MAX, err) < 0)
            return -1;
    }
    return read_file(&reading, fd_take(&live), path, size, err);
}
