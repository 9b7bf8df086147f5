#include "vmm/image/files.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "vmm/base/fd.h"
#include "vmm/base/hex.h"
#include "vmm/base/memory.h"
#include "vmm/base/room.h"
#include "vmm/image/store.h"

#define CHUNK (128 * KIB)

void image_files_close(struct image_files *files)
{
    fd_close(&files->output);
    fd_close(&files->stack_file);
}

int image_file_hash(struct image_file *file, int copy)
{
    SCOPED_FREE char *chunk = memory_new(1, CHUNK);
    struct sha256 hash;

    sha256_begin(&hash);
    for (uint64_t done = 0; done < file->size; done += CHUNK) {
        const size_t count = MIN(CHUNK, file->size - done);

        if (fd_read_at(file->fd, chunk, count, file->offset + done) < 0 ||
            (copy >= 0 && room_write_at(copy, chunk, count, done, done) < 0))
            return -1;
        sha256_add(&hash, chunk, count);
    }
    file->hash = sha256_end(&hash);
    return 0;
}

bool image_file_is_intact(const struct image_file *file)
{
    struct image_file found = *file;

    return image_file_hash(&found, -1) == 0 && strcmp(found.hash.hex, file->hash.hex) == 0;
}

static int take_whole(struct image_file *file, int fd, struct error *err)
{
    struct stat info;

    if (fstat(fd, &info) < 0)
        return fail_errno(err, "cannot read the image");
    *file = (struct image_file){.fd = fd, .size = (uint64_t)info.st_size};
    return 0;
}

static void set_hash(struct image_file *file, const char *hex)
{
    snprintf(file->hash.hex, sizeof(file->hash.hex), "%s", hex);
    for (size_t i = 0; i < SHA256_SIZE; i++)
        file->hash.bytes[i] =
            (unsigned char)strtoul((char[]){hex[2 * i], hex[2 * i + 1], 0}, NULL, 16);
}

static void take_sources(struct image_files *files, json_object *record)
{
    json_object *listed = json_get(record, "layers", json_type_array);

    for (size_t i = 0; i < MIN(files->count, json_length(listed)); i++) {
        const char *source = json_get_text(json_object_array_get_idx(listed, i), "source");

        if (source)
            snprintf(files->layers[i].source, sizeof(files->layers[i].source), "%s", source);
    }
}

int image_files_borrow(struct image_files *files, const struct image *image, struct error *err)
{
    struct layer_stack stack;

    files->count = 0;
    if (image->root < 0)
        return 0;
    if (take_whole(&files->root, image->root, err) < 0 ||
        layer_stack_read(&stack, image->root, err) < 0)
        return -1;
    if (stack.count != layer_files_count(image->layers))
        return fail(err, ERROR_BAD_IMAGE, "the image's list of layers has changed");
    set_hash(&files->root, image_digest_hex(image->digest));
    files->layers[0] = files->root;
    files->count = MAX(stack.count, 1);
    for (size_t i = 0; i < stack.count; i++) {
        struct image_file *layer = &files->layers[i];

        *layer = (struct image_file){.fd = image->layers->fds[i], .size = stack.layers[i].size};
        memcpy(layer->hash.bytes, stack.layers[i].sha256, SHA256_SIZE);
        hex_encode(layer->hash.hex, layer->hash.bytes, SHA256_SIZE);
    }
    take_sources(files, image->record);
    return 0;
}

int image_files_finish(struct image_files *files, uint64_t mask_offset, size_t mask_count,
                       struct error *err)
{
    struct layer_stack stack = {.count = files->count, .mask_count = mask_count};

    if (files->count == 1) {
        files->root = files->layers[0];
        return 0;
    }
    SCOPED_FREE struct mask_range *mask = memory_new(mask_count, sizeof(*mask));
    if (fd_read_at(files->output, mask, mask_count * sizeof(*mask), mask_offset) < 0)
        return fail(err, ERROR_BAD_IMAGE, "the converter made no mask");
    for (size_t i = 0; i < files->count; i++) {
        memcpy(stack.layers[i].sha256, files->layers[i].hash.bytes, SHA256_SIZE);
        stack.layers[i].size = files->layers[i].size;
    }
    files->stack_file = image_store_scratch(err);
    if (files->stack_file < 0 || layer_stack_write(&stack, mask, files->stack_file, err) < 0 ||
        take_whole(&files->root, files->stack_file, err) < 0)
        return -1;
    files->root.is_new = true;
    return image_file_hash(&files->root, -1) < 0 ? fail_errno(err, "cannot read the new image") : 0;
}

static void describe(const struct image_file *file, uint64_t size, json_object *object)
{
    SCOPED_FREE char *digest = text_format(DIGEST_PREFIX "%s", file->hash.hex);

    json_set_text(object, "digest", digest);
    json_set_int(object, "size", (int64_t)size);
}

void image_files_describe(const struct image_files *files, json_object *record)
{
    json_object *layers = json_new_array();
    uint64_t size = files->count > 1 ? files->root.size : 0;

    for (const struct image_file *each = files->layers; each < files->layers + files->count;
         each++) {
        json_object *layer = json_new_object();

        describe(each, each->size, layer);
        if (*each->source)
            json_set_text(layer, "source", each->source);
        json_append(layers, layer);
        size += each->size;
    }
    describe(&files->root, size, record);
    json_set(record, "layers", layers);
}
