/* Two layers, applied in order and written as an image. An image that is read back and written
 * again must come out the same, byte for byte. */
#include <stdio.h>
#include <unistd.h>

#include "tests/fuzz/fuzz.h"
#include "vmm/base/fd.h"
#include "vmm/base/pax.h"
#include "vmm/image/convert/converter.h"
#include "vmm/image/convert/tar.h"
#include "vmm/image/limits.h"

#define ROOM MIB
#define CHECKSUM_AT 148
#define MAGIC_AT 257

static struct converter converter;
static int layer_file;
static int images[2];

void fuzz_set_up(void)
{
    struct error err;

    converter.spool.fd = memory_file();
    converter.spool.budget = &converter.budget;
    converter.spool.compressor = squash_compressor(&err);
    layer_file = memory_file();
    images[0] = memory_file();
    images[1] = memory_file();
}

static void start_afresh(void)
{
    rootfs_destroy(&converter.tree);
    converter.tree = (struct rootfs){0};
    converter.budget = (struct budget){.max_size = ROOM, .scale = 1};
    converter.spool.size = 0;
    converter.spool.holes = IMAGE_HOLES_MAX - ROOM;
    rootfs_init(&converter.tree);
}

/* Without this, nearly every change to a header would end at its checksum. */
UNTRACED static void mend_checksums(uint8_t *tar, size_t size)
{
    for (uint8_t *block = tar; size >= TAR_BLOCK; block += TAR_BLOCK, size -= TAR_BLOCK) {
        unsigned sum = 0;

        if (memcmp(block + MAGIC_AT, "ustar", 5) != 0)
            continue;
        memset(block + CHECKSUM_AT, ' ', 8);
        for (size_t i = 0; i < TAR_BLOCK; i++)
            sum += block[i];
        snprintf((char *)block + CHECKSUM_AT, 7, "%06o", sum % 01000000);
    }
}

static int apply(struct input bytes, enum tar_kind kind, struct error *err)
{
    SCOPED_FREE uint8_t *tar = malloc(bytes.size + 1);
    struct blob blob = {.fd = layer_file, .part = true, .length = bytes.size, .size = SIZE_UNKNOWN};

    memcpy(tar, bytes.data, bytes.size);
    mend_checksums(tar, bytes.size);
    fill_file(layer_file, tar, bytes.size);
    return layer_apply(&converter, &blob, NULL, kind, err);
}

static int write_image(int fd, struct buffer *bytes, struct error *err)
{
    fill_file(fd, "", 0);
    if (squash_write(&converter, fd, err) < 0)
        return -1;
    require(lseek(fd, 0, SEEK_SET) == 0 && buffer_read_fd(bytes, fd, "it", 16 * ROOM, err) == 0);
    return 0;
}

bool fuzz_one(struct input *input)
{
    SCOPED_BUFFER struct buffer first = {0};
    SCOPED_BUFFER struct buffer second = {0};
    enum tar_kind kind = take8(input) % (TAR_SEALED + 1);
    struct input lower = take_bytes(input, take8(input) * (size_t)TAR_BLOCK);
    struct error err = {0};

    start_afresh();
    if ((lower.size > 0 && apply(lower, TAR_SEALED, &err) < 0) || apply(*input, kind, &err) < 0 ||
        write_image(images[0], &first, &err) < 0) {
        require(err.code != ERROR_HOST_ERROR);
        return refused(&err, ERROR_NONE);
    }
    start_afresh();
    converter.budget.max_size = 4 * ROOM;
    converter.spool.holes = 0;
    if (squash_read(&converter, images[0], &err) < 0 || write_image(images[1], &second, &err) < 0)
        fuzz_fail(__FILE__, __LINE__, err.message);
    require(first.size == second.size && memcmp(first.data, second.data, first.size) == 0);
    return true;
}

static int keep(void *context, struct error *err)
{
    (void)context;
    (void)err;
    return 0;
}

static void add(struct buffer *tar, struct pax_entry entry, mode_t type)
{
    static const struct buffer none;
    struct error err;

    entry.info.st_mode = type | 0755;
    entry.attributes = entry.attributes ? entry.attributes : &none;
    if (entry.info.st_size == 0) {
        pax_add_entry(tar, &entry);
        return;
    }
    SCOPED_FD int content = memory_file();
    require(fd_write_at(content, "text", 4, (uint64_t)entry.info.st_size - 4) == 0);
    require(fstat(content, &entry.info) == 0);
    require(pax_add_file(tar, &entry, content, keep, NULL, &err) == 0);
}

static void seed_layers(const struct buffer *lower, const void *upper, size_t size)
{
    seed_bytes((uint8_t[]){TAR_CHANGES, (uint8_t)(lower->size / TAR_BLOCK)}, 2);
    seed_bytes(lower->data, lower->size);
    seed_bytes(upper, size);
    seed_end();
}

void fuzz_seed(void)
{
    SCOPED_BUFFER struct buffer lower = {0};
    SCOPED_BUFFER struct buffer upper = {0};
    SCOPED_BUFFER struct buffer attributes = {0};
    uint8_t packed[4 * KIB];
    struct error err;

    require(pax_add_attribute(&attributes, "user.a", "b", 1, &err) == 0);
    add(&lower, (struct pax_entry){.path = "d/e", .attributes = &attributes}, S_IFDIR);
    add(&lower, (struct pax_entry){.path = "d/f", .info.st_size = 4}, S_IFREG);
    add(&lower, (struct pax_entry){.path = "l", .target = "/d/../d"}, S_IFLNK);
    add(&upper, (struct pax_entry){.path = "l/h", .hard_link = "d/f"}, S_IFREG);
    add(&upper, (struct pax_entry){.path = "d/.wh.f"}, S_IFREG);
    add(&upper, (struct pax_entry){.path = "d/e/.wh..wh..opq"}, S_IFREG);
    add(&upper, (struct pax_entry){.path = "null", .info.st_rdev = 0x103}, S_IFCHR);
    pax_end(&upper);
    seed_layers(&lower, upper.data, upper.size);
    seed_layers(&lower, packed, ZSTD_compress(packed, sizeof(packed), upper.data, upper.size, 1));

    upper.size = lower.size = 0;
    add(&upper, (struct pax_entry){.path = "sparse", .info.st_size = 2 * SQUASH_BLOCK_SIZE + 4},
        S_IFREG);
    pax_end(&upper);
    seed_layers(&lower, upper.data, upper.size);
}
