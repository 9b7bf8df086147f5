/* mayfly-convert: turns tars into SquashFS layers, and back. It runs only in the jail that
 * vmm/image/conversion.c makes, with the descriptors of vmm/image/protocol.h. */
#include <errno.h>
#include <sys/resource.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/room.h"
#include "vmm/image/convert/build_context.h"
#include "vmm/image/convert/copy.h"
#include "vmm/image/convert/export.h"
#include "vmm/image/convert/manifest.h"
#include "vmm/image/convert/platform.h"
#include "vmm/image/convert/supervisor.h"
#include "vmm/image/limits.h"

static int check_root(struct converter *converter, struct error *err)
{
    if (!converter->tree.root->children)
        return fail(err, ERROR_BAD_IMAGE, "it holds no files");
    return platform_check_tree(&converter->tree, err);
}

/* For a tar that is no image, and so is taken to be a root file system. */
static int from_root_tar(struct converter *converter, struct blob *tar, struct error *err)
{
    if (layer_apply(converter, tar, NULL, TAR_ROOT, err) < 0 ||
        build_context_refuse(&converter->tree, err) < 0)
        return -1;
    return check_root(converter, err);
}

static int from_folder(struct converter *converter, struct error *err)
{
    SCOPED_SOURCE struct source source = {0};
    SCOPED_BLOB struct blob packed = BLOB_NONE;
    int found = layout_apply(converter, &source, err);

    if (found != 0)
        return MIN(found, 0);
    packed.owned = true;
    if (supervisor_ask(IMAGE_PACK, "", &packed.fd, err) < 0)
        return -1;
    return from_root_tar(converter, &packed, err);
}

static int from_squash(struct converter *converter, int fd, struct error *err)
{
    struct data_file *file = stack_new_file(&converter->stack);

    file->fd = fd;
    if (squash_read(converter, &converter->tree, file, SQUASH_IMPORTED, err) < 0)
        return -1;
    return check_root(converter, err);
}

static int from_archive(struct converter *converter, struct error *err)
{
    SCOPED_SOURCE struct source source = {0};
    char magic[4];

    if (source_take_archive(&source, converter, CONVERTER_INPUT, err) < 0)
        return -1;
    /* A tar's first name could begin with the magic, but the version would not follow. */
    if (fd_read_at(source.archive.fd, magic, 4, 0) == 0 && memcmp(magic, "hsqs", 4) == 0 &&
        fd_read_at(source.archive.fd, magic, 4, 28) == 0 && memcmp(magic, "\4\0\0", 4) == 0)
        return from_squash(converter, source.archive.fd, err);

    int found = source_list_archive(&source, err) < 0 ? -1 : layout_apply(converter, &source, err);
    if (found != 0)
        return MIN(found, 0);
    source_close(&source);
    supervisor_expect(source.archive.length);
    return from_root_tar(converter, &source.archive, err);
}

static int from_step(struct converter *converter, struct error *err)
{
    json_object *copy = json_object_object_get(converter->request, "copy");
    struct blob layer = BLOB_NONE;

    if (converter_load_parent(converter, true, err) < 0)
        return -1;
    if (copy)
        return copy_apply(converter, copy, err);
    if (!json_get_flag(converter->request, "has_input"))
        return 0;
    const off_t size = lseek(CONVERTER_INPUT, 0, SEEK_END);
    if (size < 0)
        return fail_errno(err, "cannot read the changes");
    layer.fd = CONVERTER_INPUT;
    layer.part = true;
    layer.length = (uint64_t)size;
    supervisor_expect(layer.length);
    if (layer_apply(converter, &layer, NULL, TAR_CHANGES, err) < 0)
        return fail_within(err, "the guest's changes");
    return 0;
}

static int run_job(struct converter *converter, struct error *err)
{
    static int (*const jobs[])(struct converter *, struct error *) = {
        [CONVERT_FOLDER] = from_folder,     [CONVERT_ARCHIVE] = from_archive,
        [CONVERT_MANIFEST] = manifest_pull, [CONVERT_BLOBS] = manifest_pull_layers,
        [CONVERT_STEP] = from_step,         [CONVERT_EXPORT] = export_image,
    };
    int64_t job;

    if (!json_get_int(converter->request, "job", 0, ARRAY_LEN(jobs) - 1, &job))
        return fail(err, ERROR_HOST_ERROR, "the converter is from another release of mayfly");
    if (jobs[job](converter, err) < 0)
        return -1;
    return converter_job_makes_image((enum converter_job)job) ? converter_end_image(converter, err)
                                                              : 0;
}

static int prepare(struct converter *converter, struct error *err)
{
    SCOPED_BUFFER struct buffer text = {0};
    struct rlimit cpu;
    int64_t max_size;
    int64_t quota;

    if (getrlimit(RLIMIT_CPU, &cpu) == 0) {
        cpu.rlim_cur = cpu.rlim_max = MIN(cpu.rlim_max, CONVERTER_CPU_SECONDS_MAX);
        setrlimit(RLIMIT_CPU, &cpu);
    }
    if (buffer_read_fd(&text, CONVERTER_REQUEST, "the request", IMAGE_DOCUMENT_MAX, err) < 0 ||
        !(converter->request = json_parse_object(text.data, text.size, err)))
        return -1;
    if (json_get_int(converter->request, "max_size", 0, INT64_MAX, &max_size))
        converter->budget.max_size = (uint64_t)max_size;
    if (json_get_int(converter->request, "quota", 0, INT64_MAX, &quota))
        converter->budget.quota = (uint64_t)quota;
    converter->layers_read = json_new_object();
    converter->budget.scale = 1;
    converter->stack.output = CONVERTER_OUTPUT;
    rootfs_init(&converter->tree);
    return spool_init(&converter->spool, CONVERTER_SPOOL, &converter->budget, err);
}

int main(void)
{
    static struct converter converter;
    struct error err;
    size_t size;

    memory_exit_on_failure(CONVERTER_EXIT_NO_MEMORY);
    converter.answer = json_new_object();
    if (prepare(&converter, &err) < 0 || run_job(&converter, &err) < 0) {
        json_object *failure = json_new_object();

        json_set_text(failure, "code", error_code_name(err.code));
        json_set_text(failure, "message", err.message);
        json_release(&converter.answer);
        converter.answer = json_new_object();
        json_set(converter.answer, "error", failure);
    }
    const char *text = json_format(converter.answer, false, &size);
    if (fd_write_at(CONVERTER_ANSWER, text, size, 0) == 0)
        return 0;
    return room_ran_out(errno) ? CONVERTER_EXIT_DISK_FULL : 1;
}
