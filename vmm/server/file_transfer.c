#include "vmm/server/file_transfer.h"

#include <ctype.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/sandbox/spec.h"
#include "vmm/sandbox/volume_mounts.h"

#define PIECE_SIZE (64 * KIB)

/* Marks the answer as an attachment. The content comes from a guest, and a browser may follow a
 * signed URL, so it must never be rendered. */
static void name_download(struct exchange *x, const char *name)
{
    SCOPED_BUFFER struct buffer header = {0};

    buffer_printf(&header, "attachment; filename*=UTF-8''");

    for (size_t i = 0; i < NAME_MAX && name[i]; i++) {
        const unsigned char byte = (unsigned char)name[i];
        buffer_printf(&header, isalnum(byte) || strchr(".-_", byte) ? "%c" : "%%%02X", byte);
    }
    exchange_set_header(x, "Content-Disposition", header.data);
}

int file_transfer_send(struct exchange *x, struct file_call *file, const char *path,
                       struct error *err)
{
    struct file_item item;
    const char *data;

    if (file_call_next(file, &item, err) < 0)
        return -1;
    ssize_t size = file_call_read(file, &data, err);
    if (size < 0)
        return -1;
    name_download(x, pathname_last(path));
    /* No size is declared: the file may be growing, or be one of /proc. */
    exchange_stream(x, 200, "application/octet-stream", size ? EXCHANGE_SIZE_UNKNOWN : 0);
    for (; size > 0; size = file_call_read(file, &data, err)) {
        if (exchange_write(x, data, (size_t)size, err) < 0)
            return -1;
    }
    return (int)size;
}

void file_transfer_allow_body(struct exchange *x, const struct sandbox_entry *sandbox)
{
    const struct vm_size vm_size = spec_vm_size(spec_part(sandbox->spec, "vm"));

    exchange_limit_body(x,
                        2 * MAX(vm_size.disk, vm_size.memory) + volume_mounts_size(sandbox->spec));
}

int file_transfer_receive(struct exchange *x, struct multipart *parts, struct file_call *file,
                          struct file_entry *written, struct error *err)
{
    SCOPED_FREE char *piece = memory_new(1, PIECE_SIZE);
    ssize_t size;

    while ((size = parts ? multipart_read(parts, piece, PIECE_SIZE, err)
                         : exchange_read(x, piece, PIECE_SIZE, err)) > 0) {
        if (file_call_write(file, piece, (size_t)size, err) < 0)
            return -1;
    }
    if (size < 0 || file_call_finish(file, written, err) < 0)
        return -1;
    if (strlen(written->path) >= PATH_MAX)
        return fail(err, ERROR_GUEST_PROTOCOL, "the guest broke the protocol: a path is too long");
    return 0;
}
