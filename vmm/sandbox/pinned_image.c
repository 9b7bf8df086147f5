#include "vmm/sandbox/pinned_image.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/room.h"
#include "vmm/image/record.h"
#include "vmm/image/reference.h"
#include "vmm/image/store_folder.h"
#include "vmm/sandbox/hashed_copy.h"
#include "vmm/sandbox/image_stamp.h"
#include "vmm/sandbox/spec.h"

static const char *digest_of(json_object *spec)
{
    return json_get_text(spec_part(spec, "vm"), "image_digest") ?: "";
}

/* The stack is empty if the folder has no image, or a flat one. */
static int read_stack(int folder, struct layer_stack *stack, struct error *err)
{
    SCOPED_FD int root = openat(folder, STORE_IMAGE, O_RDONLY | O_CLOEXEC);

    stack->count = 0;
    if (root < 0)
        return errno == ENOENT ? 0 : fail_errno(err, "cannot open the sandbox's image");
    return layer_stack_read(stack, root, err);
}

/* A stack may have one layer twice, so the name may be there already. */
static bool link_file(int file, int folder, const char *name)
{
    return linkat(AT_FDCWD, fd_path(file).text, folder, name, AT_SYMLINK_FOLLOW) == 0 ||
           errno == EEXIST;
}

bool pinned_image_link(int root, const struct layer_files *layers, int folder)
{
    struct layer_stack stack = {0};
    struct error ignored;

    if (!link_file(root, folder, STORE_IMAGE) ||
        (layers && layer_stack_read(&stack, root, &ignored) < 0))
        return false;
    for (size_t i = 0; i < MIN(stack.count, layer_files_count(layers)); i++) {
        if (!link_file(layers->fds[i], folder, layer_name(&stack.layers[i]).text))
            return false;
    }
    return true;
}

void pinned_image_link_stored(int folder)
{
    struct layer_stack stack;
    struct error ignored;

    if (read_stack(folder, &stack, &ignored) < 0 || stack.count == 0)
        return;
    SCOPED_FD int blobs = image_folder_open(STORE_BLOBS, "", &ignored);
    for (size_t i = 0; blobs >= 0 && i < stack.count; i++) {
        const struct layer_name name = layer_name(&stack.layers[i]);

        (void)!linkat(blobs, name.text, folder, name.text, 0);
    }
}

int pinned_image_share(int from, int to, struct error *err)
{
    struct layer_stack stack;

    if ((!store_has(to, STORE_IMAGE) && store_link(from, to, STORE_IMAGE, err) < 0) ||
        read_stack(to, &stack, err) < 0)
        return -1;
    for (size_t i = 0; i < stack.count; i++) {
        const struct layer_name name = layer_name(&stack.layers[i]);

        if (linkat(from, name.text, to, name.text, 0) < 0 && errno != EEXIST)
            return fail_state_write(err, "cannot share an image's layer between sandboxes");
    }
    return 0;
}

/* Fails if any of the image's files is missing. */
static int stamp_folder(int folder, struct image_stamp *stamp)
{
    struct layer_stack stack;
    struct error ignored;
    struct stat info;

    if (fstatat(folder, STORE_IMAGE, &info, 0) < 0 || read_stack(folder, &stack, &ignored) < 0)
        return -1;
    stamp->root = file_stamp_of(&info);
    stamp->layer_count = stack.count;
    for (size_t i = 0; i < stack.count; i++) {
        if (fstatat(folder, layer_name(&stack.layers[i]).text, &info, 0) < 0)
            return -1;
        stamp->layers[i] = file_stamp_of(&info);
    }
    return 0;
}

static bool is_complete(int folder)
{
    struct image_stamp stamp;

    return stamp_folder(folder, &stamp) == 0;
}

struct search {
    json_object *spec;
    int folder;
    bool is_done;
};

static void share_if_same(void *context, const struct sandbox_entry *other)
{
    struct search *search = context;
    struct image_stamp stamp;
    struct error ignored;

    if (!search->is_done && !strcmp(digest_of(other->spec), digest_of(search->spec)) &&
        stamp_folder(other->folder, &stamp) == 0 && image_stamp_holds(search->spec, &stamp))
        search->is_done = pinned_image_share(other->folder, search->folder, &ignored) == 0 &&
                          is_complete(search->folder);
}

/* Gives the copy its name only if it has `digest`. It keeps the file's times, for the stamp. */
static int copy_file(int file, const char *digest, int folder, const char *name, struct error *err)
{
    struct hashed_copy copy = {.from = file,
                               .from_name = "the image",
                               .to_name = "a copy of the image",
                               .needs_room = true,
                               .from_start = true};
    struct stat info;

    if (store_has(folder, name))
        return 0;
    SCOPED_FD int to = copy.to = openat(folder, ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, 0400);
    if (to < 0 || fstat(file, &info) < 0)
        return fail_state_write(err, "cannot keep a copy of the image");
    if (hashed_copy(&copy, (uint64_t)info.st_size, err) < 0)
        return -1;
    if (!hashed_copy_has_digest(&copy, digest))
        return fail(err, ERROR_IMAGE_CHANGED, "the image's file does not match its digest");
    if (futimens(to, (struct timespec[]){info.st_atim, info.st_mtim}) < 0 || fsync(to) < 0 ||
        !link_file(to, folder, name))
        return fail_state_write(err, "cannot keep a copy of the image");
    return 0;
}

int pinned_image_complete(json_object *spec, int root, const struct layer_files *layers, int folder,
                          struct error *err)
{
    struct search search = {spec, .folder = folder};
    struct layer_stack stack;

    if (is_complete(folder))
        return 0;
    if (store_each(share_if_same, &search, NULL, err) < 0 || search.is_done)
        return search.is_done ? 0 : -1;
    if (copy_file(root, digest_of(spec), folder, STORE_IMAGE, err) < 0 ||
        read_stack(folder, &stack, err) < 0)
        return -1;
    if (stack.count != layer_files_count(layers))
        return fail(err, ERROR_IMAGE_CHANGED, "the image's layers do not match its digest");
    for (size_t i = 0; i < stack.count; i++) {
        const struct stack_layer *layer = &stack.layers[i];

        if (copy_file(layers->fds[i], layer_digest(layer).text, folder, layer_name(layer).text,
                      err) < 0)
            return -1;
    }
    return 0;
}

int pinned_image_sync(int folder, struct error *err)
{
    struct layer_stack stack;

    if (store_sync(folder, STORE_IMAGE, err) < 0 || read_stack(folder, &stack, err) < 0)
        return -1;
    for (size_t i = 0; i < stack.count; i++) {
        if (store_sync(folder, layer_name(&stack.layers[i]).text, err) < 0)
            return -1;
    }
    return 0;
}

/* With `blobs`, only what has left that folder counts. There the file is named `blob`. */
static uint64_t size_of(int folder, const char *name, int blobs, const char *blob)
{
    struct stat info;

    if (fstatat(folder, name, &info, 0) < 0 || (blobs >= 0 && store_has(blobs, blob)))
        return 0;
    return (uint64_t)info.st_blocks * S_BLKSIZE / (blobs < 0 ? 1 : MAX(info.st_nlink, 1));
}

uint64_t pinned_image_size(int folder, json_object *spec)
{
    const bool is_brought = json_get_flag(spec, "brought_image");
    struct layer_stack stack;
    struct error ignored;

    if (!is_brought && !json_get_text(spec_part(spec, "image_record"), "owner"))
        return 0;
    SCOPED_FD int blobs = is_brought ? -1 : image_folder_open(STORE_BLOBS, "", &ignored);
    SCOPED_FREE char *root =
        text_format("%s" LAYER_SUFFIX, image_digest_hex(digest_of(spec)) ?: "");
    uint64_t size = size_of(folder, STORE_IMAGE, blobs, root);

    if (read_stack(folder, &stack, &ignored) < 0)
        return size;
    for (size_t i = 0; i < stack.count; i++) {
        const struct layer_name name = layer_name(&stack.layers[i]);

        size += size_of(folder, name.text, blobs, name.text);
    }
    return size;
}

/* A folder that has no image can still use the one of that name, if it is the same. */
static int open_by_name(json_object *spec, struct image *image, struct error *err)
{
    const char *name = json_get_text(spec, "image");

    if (image_open(image, name, err) < 0)
        return -1;
    if (strcmp(image->digest, digest_of(spec)) != 0)
        return fail(err, ERROR_IMAGE_CHANGED, "the image '%s' was replaced after the VM was saved",
                    name);
    return 0;
}

int pinned_image_open(const struct sandbox_entry *entry, struct image *image, struct error *err)
{
    image->root = openat(entry->folder, STORE_IMAGE, O_RDONLY | O_CLOEXEC);
    if (image->root < 0)
        return open_by_name(entry->spec, image, err);
    image->record = json_copy(spec_part(entry->spec, "image_record"));
    if (image_record_read(image, err) < 0)
        return -1;
    if (layer_files_open(&image->layers, image->root, entry->folder, err) == 0)
        return 0;
    if (err->code == ERROR_IMAGE_NOT_FOUND || err->code == ERROR_BAD_IMAGE)
        err->code = ERROR_BAD_SNAPSHOT;
    return fail_within(err, "cannot open the image of %s", entry->id);
}
