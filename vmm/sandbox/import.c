/* Stores an exported file as a snapshot. export.h declares it. */
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/room.h"
#include "vmm/copy/real_path.h"
#include "vmm/engine/snapshot.h"
#include "vmm/image/record.h"
#include "vmm/sandbox/admission.h"
#include "vmm/sandbox/archive.h"
#include "vmm/sandbox/export.h"
#include "vmm/sandbox/image_stamp.h"
#include "vmm/sandbox/keep.h"
#include "vmm/sandbox/pinned_image.h"
#include "vmm/sandbox/spec.h"

struct import {
    struct copy_path path; /* has no name for standard input */
    int file;
    struct error unread; /* has a code if the header was not read */
    struct archive_header header;
    struct origin_vm origin; /* has only the image, for admission */
    struct image local;      /* this host's image of that name, if it is the same */
    struct keeping keeping;
    struct sandbox_entry entry;
};

static void import_free(struct import *import)
{
    copy_path_close(&import->path);
    archive_header_free(&import->header);
    origin_vm_close(&import->origin);
    image_close(&import->local);
    store_close(&import->entry);
}

/* Admission denies a file that is not granted. Its denial must not quote what the file holds. */
static bool may_read(const struct policy *policy, const struct copy_path *path)
{
    char real[PATH_MAX];

    return !policy || (copy_path_real(path, real) &&
                       policy_allows_reading(policy, &(struct policy_request){0}, real));
}

/* An export's image has its mask applied, and so another digest, but gives the guest the same disk
 * as its source. If the source is here, it is used. A false claim only breaks the file's own VM. */
static void prefer_source(const struct archive_header *header, json_object *record)
{
    SCOPED_IMAGE struct image local = IMAGE_NONE;
    struct error ignored;

    if (header->source_digest && image_open(&local, header->image_name, &ignored) == 0 &&
        !strcmp(local.digest, header->source_digest))
        json_set_text(record, "digest", local.digest);
}

static const char *digest_in_file(const struct import *import)
{
    return json_get_text(import->header.image_record, "digest");
}

static int read_header(struct import *import, struct sandbox *sandbox, const char *path,
                       struct error *err)
{
    struct sandbox_request *request = &sandbox->request;
    struct image *image = &import->origin.image;

    request->inputs = &import->path;
    request->input_count = path != NULL;
    if (path) {
        const int opened = copy_path_open_stored_file(&import->path, path, err);

        import->path.host = text_copy(path);
        import->path.guest = text_copy("/");
        if (opened < 0)
            return -1;
        if (!may_read(request->policy, &import->path))
            return fail(err, ERROR_DENIED, "denied: the policy does not grant %s", path);
    }
    import->file = path ? import->path.fd : STDIN_FILENO;
    if (archive_read_header(import->file, &import->header, err) < 0)
        return -1;
    request->image = import->header.image_name;
    request->vm_size = import->header.vm_size;
    request->user = import->header.user;
    request->workdir = import->header.workdir;
    request->session.origin = &import->origin;
    image->record = json_copy(import->header.image_record);
    prefer_source(&import->header, image->record);
    return image_record_read(image, err);
}

/* The files that an import writes have no times: see receive_file(). */
static void stamp_brought_image(const struct archive_header *header, struct image_stamp *stamp)
{
    *stamp = (struct image_stamp){.root.size = (int64_t)header->sizes[PART_IMAGE],
                                  .layer_count = header->layer_count};
    for (size_t i = 0; i < header->layer_count; i++)
        stamp->layers[i].size = (int64_t)header->layer_sizes[i];
}

/* A policy grants images by name, and the file may give any name to any content. So content that is
 * not what the name means here needs a policy that would let its caller make an image. */
static int admit_image(struct import *import, struct sandbox *sandbox, struct error *err)
{
    const struct policy *policy = sandbox->request.policy;
    const char *name = import->header.image_name;
    struct image_stamp stamp;
    struct error denial;

    if (image_open(&import->local, name, &denial) == 0 &&
        !strcmp(import->local.digest, import->origin.image.digest)) {
        json_set(sandbox->spec, "image_record", spec_image_record(&import->local));
        if (image_stamp_take(&stamp, &import->local) == 0)
            image_stamp_set(sandbox->spec, &stamp);
        return 0;
    }
    image_close(&import->local);
    json_set_flag(sandbox->spec, "brought_image", true);
    stamp_brought_image(&import->header, &stamp);
    image_stamp_set(sandbox->spec, &stamp);
    if (!policy || policy->build || names_find(&policy->images, "*") >= 0)
        return 0;
    error_set(&denial, ERROR_DENIED,
              "the snapshot brings an image that is not this host's '%s', which needs \"build\": "
              "true, or \"*\" among \"images\", in the policy",
              name);
    if (admit_record_denial(sandbox, "images", &denial, err) < 0)
        return -1;
    return fail(err, ERROR_DENIED, "denied: %s", denial.message);
}

struct incoming_file {
    const char *noun;
    uint64_t size;
    const char *digest; /* or NULL */
    const char *name;   /* with none, it is only checked */
    mode_t mode;
};

static int receive_file(struct import *import, const struct incoming_file *in, struct error *err)
{
    const int flags = O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC;
    SCOPED_FD int file = in->name ? openat(import->entry.folder, in->name, flags, in->mode) : -1;
    struct hashed_copy copy = {import->file, file, "the file", in->noun, .needs_room = true};

    if (in->name && file < 0)
        return fail_state_write(err, "cannot store the snapshot");
    if (archive_read_part(&copy, in->size, err) < 0)
        return -1;
    if (in->digest && !hashed_copy_has_digest(&copy, in->digest))
        return fail(err, ERROR_BAD_SNAPSHOT, "the file's image does not have its digest");
    /* Neither a check stamp nor the image's may rest on the time of this copy. */
    if (in->name && futimens(file, (struct timespec[]){{0}, {0}}) < 0)
        return fail_state_write(err, "cannot store the snapshot");
    return 0;
}

static int receive_part(struct import *import, enum archive_part part, const char *name,
                        struct error *err)
{
    static const char *const nouns[PART_COUNT] = {"its VM", "its image", "its baseline"};
    const char *digest = name ? import->origin.image.digest : digest_in_file(import);
    const struct incoming_file in = {nouns[part], import->header.sizes[part],
                                     part == PART_IMAGE ? digest : NULL, name,
                                     part == PART_IMAGE ? 0400 : 0600};

    return receive_file(import, &in, err);
}

/* The image's root has arrived, and had its digest. The header must agree with it, since the quota
 * was applied to the header's sizes. */
static int read_stack(struct import *import, int root, struct layer_stack *stack, struct error *err)
{
    const struct archive_header *header = &import->header;
    SCOPED_FREE struct mask_range *mask = NULL;

    if (layer_stack_read(stack, root, err) < 0 ||
        !(mask = layer_stack_read_mask(stack, root, err))) {
        err->code = err->code == ERROR_BAD_IMAGE ? ERROR_BAD_SNAPSHOT : err->code;
        return -1;
    }
    bool agrees = stack->count == header->layer_count;
    for (size_t i = 0; agrees && i < stack->count; i++)
        agrees = stack->layers[i].size == header->layer_sizes[i];
    return agrees ? 0
                  : fail(err, ERROR_BAD_SNAPSHOT, "the file's header does not describe its image");
}

static int receive_layers(struct import *import, bool brings_image, struct error *err)
{
    const int folder = import->entry.folder;
    SCOPED_FD int brought = brings_image ? openat(folder, STORE_IMAGE, O_RDONLY | O_CLOEXEC) : -1;
    struct layer_stack stack;

    if (brings_image && brought < 0)
        return fail_errno(err, "cannot open the snapshot's image");
    if (read_stack(import, brings_image ? brought : import->local.root, &stack, err) < 0)
        return -1;
    for (size_t i = 0; i < stack.count; i++) {
        const struct layer_name name = layer_name(&stack.layers[i]);
        const struct layer_digest digest = layer_digest(&stack.layers[i]);
        /* A stack may have one layer twice. */
        const bool is_kept = brings_image && !store_has(folder, name.text);
        const struct incoming_file in = {"its image", stack.layers[i].size,
                                         brings_image ? digest.text : NULL,
                                         is_kept ? name.text : NULL, 0400};

        if (receive_file(import, &in, err) < 0)
            return -1;
    }
    return 0;
}

static bool is_same_size(uint64_t a, uint64_t b)
{
    return (a + MIB - 1) / MIB == (b + MIB - 1) / MIB;
}

/* The VM must be the one that was admitted. */
static int check_vm(struct import *import, struct error *err)
{
    SCOPED_FD int file = openat(import->entry.folder, STORE_SNAPSHOT, O_RDWR | O_CLOEXEC);
    const struct vm_size *size = &import->header.vm_size;
    struct snapshot_info info;

    if (file < 0 || fchmod(file, 0400) < 0)
        return fail_errno(err, "cannot open the snapshot");
    if (snapshot_describe(file, &info, err) < 0)
        return -1;
    if (info.has_base || !is_same_size(info.vm_size.memory, size->memory) ||
        !is_same_size(info.vm_size.disk, size->disk) || info.vm_size.cpus != size->cpus ||
        strcmp(info.image_digest, digest_in_file(import)) != 0)
        return fail(err, ERROR_BAD_SNAPSHOT, "the file's header does not describe its VM");
    if (strcmp(info.image_digest, import->origin.image.digest) != 0 &&
        snapshot_set_image(file, import->origin.image.digest, err) < 0)
        return -1;
    import->keeping.disk_only = !info.has_memory;
    return snapshot_check(&(struct vm_snapshot){file, -1, false}, err);
}

static int receive(struct import *import, struct error *err)
{
    const uint64_t *sizes = import->header.sizes;
    const bool brings_image = import->local.root < 0;
    struct keeping *keeping = &import->keeping;

    keeping->size = sizes[PART_SNAPSHOT] + sizes[PART_BASELINE] +
                    brings_image * archive_image_size(&import->header);
    if (keep_check(keeping, err) < 0 || keep_begin(keeping, -1, &import->entry, err) < 0 ||
        receive_part(import, PART_SNAPSHOT, STORE_SNAPSHOT, err) < 0 || check_vm(import, err) < 0 ||
        receive_part(import, PART_IMAGE, brings_image ? STORE_IMAGE : NULL, err) < 0 ||
        receive_part(import, PART_BASELINE, sizes[PART_BASELINE] ? STORE_BASELINE : NULL, err) <
            0 ||
        receive_layers(import, brings_image, err) < 0 || archive_read_end(import->file, err) < 0)
        return -1;
    if (!brings_image &&
        !pinned_image_link(import->local.root, import->local.layers, import->entry.folder) &&
        pinned_image_complete(keeping->spec, import->local.root, import->local.layers,
                              import->entry.folder, err) < 0)
        return -1;
    return keep_finish(keeping, &import->entry, err);
}

static int store(struct import *import, struct sandbox *sandbox, struct error *err)
{
    const int status = admit_image(import, sandbox, err) < 0 ? -1 : receive(import, err);
    json_object *details = keep_describe(&import->keeping, status < 0 ? err : NULL);
    struct error unrecorded;

    json_set_text(details, "purpose", "import");
    json_set_text(details, "image_digest", import->origin.image.digest);
    if (audit_context_write(&sandbox->audit, "snapshot", details, &unrecorded) < 0)
        *err = unrecorded;
    else if (status == 0)
        return 0;
    store_remove(&import->entry);
    return -1;
}

int snapshot_import(const struct sandbox_request *request, const char *name, const char *path,
                    char id[SANDBOX_ID_SIZE], struct error *err)
{
    SCOPED(import_free)
    struct import import = {.path = COPY_PATH_NONE,
                            .origin = ORIGIN_VM_NONE,
                            .local = IMAGE_NONE,
                            .entry = SANDBOX_ENTRY_NONE};
    SCOPED_RESULT struct sandbox_result result = {0};
    struct sandbox_request session = *request;

    session.session = (struct session_request){.is_import = true};
    session_request_begin(&session.session);
    sandbox_result_init(&result);
    SCOPED_SANDBOX struct sandbox *sandbox = sandbox_new(&session, NULL, &result);
    if (read_header(&import, sandbox, path, &import.unread) < 0)
        sandbox->request.unopened = &import.unread;
    if (sandbox_advance(sandbox) != SANDBOX_ADMITTED) {
        while (sandbox_advance(sandbox) != SANDBOX_DONE)
            continue;
        *err = result.error;
        return -1;
    }
    memcpy(id, result.id, SANDBOX_ID_SIZE);
    import.keeping = (struct keeping){sandbox->spec, KEEP_SNAPSHOT, .id = id, .name = name};
    return store(&import, sandbox, err);
}
