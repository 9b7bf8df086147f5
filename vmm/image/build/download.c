/* ADD of a URL. curl fetches it in a sandbox of the default image, so the policy's egress and the
 * audit log apply as they do to RUN. builder.h declares this. */
#include <string.h>
#include <sys/stat.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/room.h"
#include "vmm/image/build/builder.h"
#include "vmm/image/reference.h"
#include "vmm/image/store.h"

#define GUEST_PATH "/tmp/download"

struct receiver {
    struct tree_sink sink;
    int file;
    uint64_t size;
    struct sha256 hash;
};

static int receive_begin(struct tree_sink *sink, const struct tree_entry *entry, struct error *err)
{
    (void)sink;
    return entry->kind == ENTRY_FILE ? 0 : fail_protocol(err, "a download is not a file");
}

static int receive_data(struct tree_sink *sink, const void *data, uint64_t size, struct error *err)
{
    static const char zeros[64 * KIB];
    struct receiver *receiver = CONTAINER_OF(sink, struct receiver, sink);

    for (size_t count; size > 0; size -= count) {
        count = data ? size : MIN(size, sizeof(zeros));
        if (room_write_at(receiver->file, data ?: zeros, count, receiver->size, receiver->size) < 0)
            return fail_state_write(err, "cannot write to the image store");
        sha256_add(&receiver->hash, data ?: zeros, count);
        receiver->size += count;
    }
    return 0;
}

static int receive_end(struct tree_sink *sink, const struct tree_entry *entry, struct error *err)
{
    const struct timespec times[] = {entry->mtime, entry->mtime};

    (void)err;
    futimens(CONTAINER_OF(sink, struct receiver, sink)->file, times);
    return 0;
}

static int fetch(struct step *step, const char *url, struct receiver *receiver, struct error *err)
{
    const char *const command[] = {"curl",        "--fail",    "--silent",      "--show-error",
                                   "--location",  "--globoff", "--remote-time", "--proto",
                                   "=http,https", "--output",  GUEST_PATH,      "--url",
                                   url,           NULL};
    struct sandbox_request request = step_sandbox_request(step);
    SCOPED_RESULT struct sandbox_result result = {0};

    /* The result owns the copy path, since it outlasts this call if it has failed. */
    sandbox_result_init(&result);
    request.outputs = result.copy_paths = memory_new(1, sizeof(*result.copy_paths));
    request.output_count = result.copy_path_count = 1;
    if (copy_path_inline(result.copy_paths, GUEST_PATH,
                         (struct inline_file){.is_set = true, .sink = &receiver->sink}, err) < 0)
        return -1;
    request.command = command;
    request.image = IMAGE_DEFAULT;
    request.is_own_image = request.build.is_own_command = true;
    request.vm_size.memory = MIN(request.vm_size.memory, DEFAULT_MEMORY);
    request.vm_size.cpus = 1;
    step_sandbox_run(step, request, &result);
    return step_sandbox_check(step, &result, err);
}

int download(struct step *step, const char *url, const char *checksum, struct error *err)
{
    SCOPED_FD int file = image_store_scratch(err);
    struct receiver receiver = {{receive_begin, receive_data, receive_end}, .file = file};

    sha256_begin(&receiver.hash);
    if (file < 0 || fetch(step, url, &receiver, err) < 0)
        return fail_within(err, "cannot download %.200s", url);
    const struct sha256_digest digest = sha256_end(&receiver.hash);
    if (checksum && strcmp(image_digest_hex(checksum), digest.hex) != 0)
        return fail(err, ERROR_BAD_IMAGE, "%.200s has the checksum " DIGEST_PREFIX "%s, and not %s",
                    url, digest.hex, checksum);
    return fd_take(&file);
}
