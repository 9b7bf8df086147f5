/* Writes a whole export. archive.h declares it. */
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/engine/snapshot.h"
#include "vmm/sandbox/archive.h"
#include "vmm/sandbox/spec.h"

/* The image as the guest sees it. What its mask hides must not leave this host. */
struct masked_image {
    const struct image *source;
    struct mask_range *mask;
    size_t mask_count;
    struct layer_stack stack; /* with the hashes of the masked layers, and no mask */
    int root;                 /* that stack as a file; -1 if the source has no mask */
    json_object *record;
};

static void masked_image_free(struct masked_image *image)
{
    free(image->mask);
    fd_close(&image->root);
    json_release(&image->record);
}

static struct hashed_copy copy_of(int from, int to)
{
    return (struct hashed_copy){from, to, "the snapshot", "the file", .from_start = true};
}

static struct hashed_copy copy_of_layer(const struct masked_image *image, size_t index, int to)
{
    struct hashed_copy copy = copy_of(image->source->layers->fds[index], to);

    for (size_t i = 0; i < image->mask_count && image->mask[i].layer <= index; i++) {
        if (image->mask[i].layer == index && copy.mask_count++ == 0)
            copy.mask = &image->mask[i];
    }
    return copy;
}

static int copy_checked(struct hashed_copy *copy, uint64_t size, const char *digest,
                        struct error *err)
{
    if (hashed_copy(copy, size, err) < 0)
        return -1;
    if (digest && !hashed_copy_has_digest(copy, digest))
        return fail(err, ERROR_BAD_SNAPSHOT, "the snapshot's image is damaged");
    return 0;
}

/* With no `digest`, the file is only hashed. */
static int hash_file(struct hashed_copy *copy, const char *digest, struct error *err)
{
    struct stat info;

    if (fstat(copy->from, &info) < 0)
        return fail_errno(err, "cannot read the snapshot");
    return copy_checked(copy, (uint64_t)info.st_size, digest, err);
}

/* Each file is checked against its old hash first, so that a new hash never covers damage. */
static int hash_masked_layers(struct masked_image *image, struct error *err)
{
    struct hashed_copy root = copy_of(image->source->root, -1);

    if (hash_file(&root, image->source->digest, err) < 0)
        return -1;
    for (size_t i = 0; i < image->stack.count; i++) {
        struct stack_layer *layer = &image->stack.layers[i];
        struct hashed_copy masked = copy_of_layer(image, i, -1);
        struct hashed_copy whole = copy_of(masked.from, -1);

        if (masked.mask_count == 0)
            continue;
        if (copy_checked(&whole, layer->size, layer_digest(layer).text, err) < 0 ||
            hashed_copy(&masked, layer->size, err) < 0)
            return -1;
        memcpy(layer->sha256, masked.digest.bytes, SHA256_SIZE);
    }
    return 0;
}

static int apply_mask(struct masked_image *image, struct error *err)
{
    if (layer_stack_read(&image->stack, image->source->root, err) < 0)
        return -1;
    if (image->stack.count != layer_files_count(image->source->layers))
        return fail(err, ERROR_BAD_SNAPSHOT, "the snapshot's image is damaged");
    if ((image->mask_count = image->stack.mask_count) == 0)
        return 0;
    image->mask = layer_stack_read_mask(&image->stack, image->source->root, err);
    if (!image->mask || hash_masked_layers(image, err) < 0)
        return -1;
    image->stack.mask_count = 0;
    if ((image->root = memfd_create("stack", MFD_CLOEXEC)) < 0)
        return fail_errno(err, "cannot list the image's layers");
    struct hashed_copy root = copy_of(image->root, -1);
    if (layer_stack_write(&image->stack, NULL, image->root, err) < 0 ||
        hash_file(&root, NULL, err) < 0)
        return -1;
    SCOPED_FREE char *digest = text_format("sha256:%s", root.digest.hex);
    json_set_text(image->record, "digest", digest);
    return 0;
}

static int write_part(struct hashed_copy copy, uint64_t size, const char *digest, struct error *err)
{
    if (copy_checked(&copy, size, digest, err) < 0)
        return -1;
    if (fd_write_all(copy.to, copy.digest.bytes, SHA256_SIZE) < 0)
        return fail_errno(err, "cannot write the file");
    return 0;
}

static int write_all(int file, const struct origin_vm *origin, int flat,
                     const struct masked_image *image, struct error *err)
{
    json_object *settings = spec_part(origin->spec, "settings");
    const char *digest = json_get_text(image->record, "digest");
    const bool is_masked = image->root >= 0;
    const int parts[PART_COUNT] = {flat, is_masked ? image->root : origin->image.root,
                                   origin->baseline};
    struct archive_header header = {.vm_size = spec_vm_size(spec_part(origin->spec, "vm")),
                                    .image_name = json_get_text(origin->spec, "image"),
                                    .image_record = image->record,
                                    .source_digest = is_masked ? origin->image.digest : NULL,
                                    .user = json_get_text(settings, "user"),
                                    .workdir = json_get_text(settings, "workdir"),
                                    .layer_count = image->stack.count};

    for (size_t i = 0; i < PART_COUNT; i++) {
        struct stat info = {0};

        if (parts[i] >= 0 && fstat(parts[i], &info) < 0)
            return fail_errno(err, "cannot read the snapshot");
        header.sizes[i] = (uint64_t)info.st_size;
    }
    for (size_t i = 0; i < header.layer_count; i++)
        header.layer_sizes[i] = image->stack.layers[i].size;
    if ((is_masked && snapshot_set_image(flat, digest, err) < 0) ||
        archive_write_header(file, &header, err) < 0)
        return -1;
    for (size_t i = 0; i < PART_COUNT; i++) {
        if (write_part(copy_of(parts[i], file), header.sizes[i], i == PART_IMAGE ? digest : NULL,
                       err) < 0)
            return -1;
    }
    for (size_t i = 0; i < header.layer_count; i++) {
        if (write_part(copy_of_layer(image, i, file), header.layer_sizes[i],
                       layer_digest(&image->stack.layers[i]).text, err) < 0)
            return -1;
    }
    return 0;
}

int archive_write(int file, const struct origin_vm *origin, int flat, struct error *err)
{
    SCOPED(masked_image_free)
    struct masked_image image = {&origin->image, .root = -1,
                                 .record = spec_image_record(&origin->image)};

    json_object_object_del(image.record, "owner");
    return apply_mask(&image, err) < 0 ? -1 : write_all(file, origin, flat, &image, err);
}
