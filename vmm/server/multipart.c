#include "vmm/server/multipart.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/memory.h"

#define CHUNK (64 * KIB)
#define HEAD_MAX (16 * KIB)
#define DISPOSITION "Content-Disposition:"

/* Browsers write a quote or a line break in a name as %22, %0D or %0A; others use a backslash. */
static const char *unquote(const char *at, char *value)
{
    static const char *const escapes[] = {"%22\"", "%0D\r", "%0A\n"};

    for (; *at && *at != '"'; at++, value++) {
        at += *at == '\\' && (at[1] == '"' || at[1] == '\\');
        *value = *at;
        for (size_t i = 0; *value == '%' && i < ARRAY_LEN(escapes); i++) {
            if (!strncmp(at, escapes[i], 3)) {
                *value = escapes[i][3];
                at += 2;
            }
        }
    }
    *value = '\0';
    return at;
}

/* A copy of the value of `; name=value` in a header; NULL if there is none. */
static char *parameter(const char *header, const char *name)
{
    SCOPED_FREE char *value = memory_new(1, strlen(header) + 1);

    for (const char *at = strchr(header, ';'); at; at = strchr(at, ';')) {
        at += 1 + strspn(at + 1, " \t");
        const size_t length = strcspn(at, "=; \t");
        const bool wanted = length == strlen(name) && !strncasecmp(at, name, length);

        at += length + strspn(at + length, "= \t");
        if (*at == '"')
            at = unquote(at + 1, value);
        else
            *(char *)mempcpy(value, at, strcspn(at, "; \t")) = '\0';
        if (wanted)
            return TAKE(value);
    }
    return NULL;
}

int multipart_begin(struct multipart *parts, const char *type, struct error *err)
{
    SCOPED_FREE char *boundary = type ? parameter(type, "boundary") : NULL;

    if (!boundary || !*boundary || strlen(boundary) > MULTIPART_BOUNDARY_MAX)
        return fail(err, ERROR_BAD_REQUEST,
                    "the Content-Type needs a boundary of 1 to %d characters",
                    MULTIPART_BOUNDARY_MAX);
    snprintf(parts->delimiter, sizeof(parts->delimiter), "\r\n--%s", boundary);
    /* With this CRLF, the first delimiter looks like the others, and the preamble like a part. */
    fifo_append(&parts->window, "\r\n", 2);
    return 0;
}

static ssize_t read_exchange(void *x, void *data, size_t size, struct error *err)
{
    return exchange_read(x, data, size, err);
}

int multipart_open(struct multipart *parts, struct exchange *x, struct error *err)
{
    parts->read = read_exchange;
    parts->source = x;
    return multipart_begin(parts, exchange_header(x, "Content-Type"), err);
}

void multipart_close(struct multipart *parts)
{
    free(TAKE(parts->name));
    free(TAKE(parts->filename));
    fifo_free(&parts->window);
}

static int fill(struct multipart *parts, size_t size, struct error *err)
{
    while (fifo_size(&parts->window) < size) {
        char *room = fifo_reserve(&parts->window, CHUNK);
        ssize_t got = parts->read(parts->source, room, CHUNK, err);

        if (got <= 0)
            return got < 0 ? -1 : fail(err, ERROR_BAD_REQUEST, "the multipart body is cut short");
        fifo_commit(&parts->window, (size_t)got);
    }
    return 0;
}

ssize_t multipart_read(struct multipart *parts, void *data, size_t size, struct error *err)
{
    const size_t length = strlen(parts->delimiter);

    if (fill(parts, length, err) < 0)
        return -1;
    const char *front = fifo_front(&parts->window);
    const size_t searched = MIN(fifo_size(&parts->window), size + length - 1);
    const char *end = memmem(front, searched, parts->delimiter, length);
    const size_t count = end ? (size_t)(end - front) : searched - length + 1;

    memcpy(data, front, count);
    fifo_drop(&parts->window, count);
    return (ssize_t)count;
}

/* The window starts at the end of the delimiter's line. Returns the size of the part's headers,
 * including the blank line. */
static ssize_t find_head(struct multipart *parts, struct error *err)
{
    for (size_t size = 4; size <= HEAD_MAX; size++) {
        if (fill(parts, size, err) < 0)
            return -1;
        if (!memcmp(fifo_front(&parts->window) + size - 4, "\r\n\r\n", 4))
            return (ssize_t)size;
    }
    return fail(err, ERROR_BAD_REQUEST, "a part's headers are over 16K");
}

static int read_head(struct multipart *parts, struct error *err)
{
    const ssize_t size = find_head(parts, err);
    char head[HEAD_MAX + 1];

    if (size < 0)
        return -1;
    *(char *)mempcpy(head, fifo_front(&parts->window), (size_t)size) = '\0';
    if (strlen(head) != (size_t)size || head[strspn(head, " \t")] != '\r')
        return fail(err, ERROR_BAD_REQUEST, "a part's headers are malformed");
    fifo_drop(&parts->window, (size_t)size);
    char *line = strcasestr(head, "\r\n" DISPOSITION);
    if (line) {
        *strchr(line + 2, '\r') = '\0';
        parts->name = parameter(line, "name");
        parts->filename = parameter(line, "filename");
    }
    return 1;
}

int multipart_next(struct multipart *parts, struct error *err)
{
    const size_t length = strlen(parts->delimiter);
    char unread[4 * KIB];
    ssize_t got;

    free(TAKE(parts->name));
    free(TAKE(parts->filename));
    while ((got = multipart_read(parts, unread, sizeof(unread), err)) > 0)
        continue;
    if (got < 0 || fill(parts, length + 2, err) < 0)
        return -1;
    if (!memcmp(fifo_front(&parts->window) + length, "--", 2))
        return 0;
    fifo_drop(&parts->window, length);
    return read_head(parts, err);
}
