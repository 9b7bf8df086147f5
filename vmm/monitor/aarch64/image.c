#include "vmm/monitor/aarch64/image.h"

#include <sys/stat.h>

#include "vmm/base/fd.h"

#define INSTRUCTION_SIZE 4

static int bad_kernel(const char *why, struct error *err)
{
    return fail(err, ERROR_HOST_ERROR, "cannot load the guest kernel: %s", why);
}

int kernel_image_load(int fd, const struct guest_memory *memory, struct kernel_image *kernel,
                      struct error *err)
{
    const struct guest_region *ram = &memory->regions[0];
    struct image_header header;
    struct stat file;

    if (fstat(fd, &file) < 0 || fd_read_at(fd, &header, sizeof(header), 0) < 0 ||
        header.magic != IMAGE_MAGIC || header.flags & IMAGE_BIG_ENDIAN ||
        header.text_offset % INSTRUCTION_SIZE)
        return bad_kernel("it is not a little-endian arm64 Image", err);
    if ((uint64_t)file.st_size > header.image_size)
        return bad_kernel("it is longer than its header says", err);
    if (header.text_offset > ram->size || header.image_size > ram->size - header.text_offset)
        return bad_kernel("it does not fit in the guest's memory", err);
    if (fd_read_at(fd, ram->host + header.text_offset, (size_t)file.st_size, 0) < 0)
        return fail_errno(err, "cannot load the guest kernel");
    kernel->entry.value = ram->start.value + header.text_offset;
    kernel->end.value = kernel->entry.value + header.image_size;
    return 0;
}
