/* Two tars are stored as layers, which are then masked, read back and merged. The result must be
 * the same, byte for byte, as if the tars had been stored as one layer. */
#include <stdio.h>
#include <unistd.h>

#include "tests/fuzz/fuzz.h"
#include "vmm/base/fd.h"
#include "vmm/base/pax.h"
#include "vmm/image/convert/converter.h"
#include "vmm/image/convert/layer_tar.h"
#include "vmm/image/convert/tar.h"
#include "vmm/image/limits.h"

#define ROOM MIB
#define CHECKSUM_AT 148
#define MAGIC_AT 257

static struct converter converter;
static int layer_file;
static int stored[2];

void fuzz_set_up(void)
{
    struct error err;

    require(spool_init(&converter.spool, memory_file(), &converter.budget, &err) == 0);
    converter.stack.output = memory_file();
    layer_file = memory_file();
    stored[0] = memory_file();
    stored[1] = memory_file();
}

static void start_afresh(uint64_t room)
{
    rootfs_destroy(&converter.tree);
    stack_destroy(&converter.stack);
    fill_file(converter.stack.output, "", 0);
    converter.budget = (struct budget){.max_size = room, .scale = 1};
    converter.spool.file.size = 0;
    converter.spool.file.block_size = SQUASH_BLOCK_SIZE;
    converter.spool.holes = IMAGE_HOLES_MAX - room;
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

static void read_layer(size_t index, struct buffer *bytes)
{
    const struct data_file *layer = converter.stack.layers[index];
    SCOPED_FREE char *data = malloc(layer->size);

    require(fd_read_at(layer->fd, data, layer->size, layer->offset) == 0);
    buffer_append(bytes, data, layer->size);
}

static void require_success(int status, const struct error *err)
{
    if (status < 0)
        fuzz_fail(__FILE__, __LINE__, err->message);
}

/* Puts each layer in a file of its own, as the guest would read it. Returns how many there are. */
static size_t store_masked(void)
{
    SCOPED_BUFFER struct buffer mask = {0};

    stack_mask(&converter, &mask);
    for (size_t i = 0; i < converter.stack.count; i++) {
        SCOPED_BUFFER struct buffer bytes = {0};
        const struct mask_range *ranges = (void *)mask.data;

        read_layer(i, &bytes);
        for (size_t j = 0; j < mask.size / sizeof(*ranges); j++) {
            if (ranges[j].layer == i)
                memset(bytes.data + ranges[j].offset, 0, ranges[j].size);
        }
        fill_file(stored[i], bytes.data, bytes.size);
    }
    return converter.stack.count;
}

static int discard(void *out, struct error *err)
{
    (void)err;
    ((struct buffer *)out)->size = 0;
    return 0;
}

/* For the sanitizers to watch. Some names have no form in a tar. */
static void export_tree(void)
{
    SCOPED_BUFFER struct buffer live = {0};
    SCOPED_BUFFER struct buffer out = {0};
    struct error err;

    buffer_append(&live, "\1", 1); /* inodes are numbered 0 once their layer is stored */
    if (layer_tar_write(&(struct layer_tar){converter.tree.root, &live, &out, discard, &out},
                        &err) < 0)
        require(err.code == ERROR_BAD_IMAGE || err.code == ERROR_BAD_NAME);
}

bool fuzz_one(struct input *input)
{
    SCOPED_BUFFER struct buffer flat = {0};
    SCOPED_BUFFER struct buffer merged = {0};
    enum tar_kind kind = take8(input) % (TAR_SEALED + 1);
    struct input lower = take_bytes(input, take8(input) * (size_t)TAR_BLOCK);
    struct error err = {0};

    start_afresh(ROOM);
    if ((lower.size > 0 && apply(lower, TAR_SEALED, &err) < 0) || apply(*input, kind, &err) < 0 ||
        stack_push(&converter, true, &err) < 0) {
        require(err.code != ERROR_HOST_ERROR);
        return refused(&err, ERROR_NONE);
    }
    read_layer(0, &flat);

    start_afresh(16 * ROOM);
    if (lower.size > 0)
        require_success(apply(lower, TAR_SEALED, &err), &err);
    require_success(stack_push(&converter, false, &err), &err);
    require_success(apply(*input, kind, &err), &err);
    require_success(stack_push(&converter, true, &err), &err);
    const size_t count = store_masked();

    start_afresh(16 * ROOM);
    require_success(stack_load(&converter, stored, count, count, &err), &err);
    converter.stack.must_merge = true;
    require_success(stack_push(&converter, true, &err), &err);
    read_layer(0, &merged);
    require(flat.size == merged.size && memcmp(flat.data, merged.data, flat.size) == 0);
    export_tree();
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
    add(&lower, (struct pax_entry){.path = "d/g", .info.st_size = 9}, S_IFREG);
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
