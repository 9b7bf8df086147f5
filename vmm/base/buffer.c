#include "vmm/base/buffer.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"

void buffer_free(struct buffer *buffer)
{
    free(buffer->data);
    *buffer = (struct buffer){0};
}

void buffer_append(struct buffer *buffer, const void *data, size_t size)
{
    memory_require(size <= SIZE_MAX / 4 - buffer->size);
    size_t needed = buffer->size + size + 1;
    if (!buffer->data || needed > buffer->capacity) {
        buffer->capacity = MAX(needed, buffer->capacity * 2);
        buffer->data = memory_resize(buffer->data, buffer->capacity, 1);
    }
    if (size > 0)
        memcpy(buffer->data + buffer->size, data, size);
    buffer->size += size;
    buffer->data[buffer->size] = '\0';
}

void buffer_printf(struct buffer *buffer, const char *format, ...)
{
    va_list args;
    char *text;

    va_start(args, format);
    int length = vasprintf(&text, format, args);
    va_end(args);
    memory_require(length >= 0);
    buffer_append(buffer, text, (size_t)length);
    free(text);
}

int buffer_read_fd(struct buffer *buffer, int fd, const char *name, size_t limit, struct error *err)
{
    char chunk[16 * KIB];

    for (size_t total = 0;;) {
        ssize_t count = fd_read_full(fd, chunk, sizeof(chunk));
        if (count < 0)
            return fail_errno(err, "cannot read %s", name);
        total += (size_t)count;
        if (total > limit)
            return fail(err, ERROR_TOO_LARGE, "%s is over the limit of %zu bytes", name, limit);
        buffer_append(buffer, chunk, (size_t)count);
        if ((size_t)count < sizeof(chunk))
            return 0;
    }
}

int buffer_read_file(struct buffer *buffer, const char *path, size_t limit, struct error *err)
{
    SCOPED_FD int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY);

    if (fd < 0)
        return fail_errno(err, "cannot open %s", path);
    return buffer_read_fd(buffer, fd, path, limit, err);
}
