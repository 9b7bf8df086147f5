#include "vmm/image/import.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/image/conversion.h"
#include "vmm/image/store.h"

int image_parse_name(struct image_reference *reference, const char *name, struct error *err)
{
    if (image_reference_parse(reference, name, err) < 0)
        return -1;
    if (strcmp(reference->name, IMAGE_DEFAULT) == 0)
        return fail(err, ERROR_BAD_USAGE,
                    "the image '" IMAGE_DEFAULT "' ships with mayfly, and cannot be replaced or "
                    "removed");
    return 0;
}

int image_parse_local_name(struct image_reference *reference, const char *name, struct error *err)
{
    if (image_parse_name(reference, name, err) < 0)
        return -1;
    if (image_digest_hex(reference->version))
        return fail(err, ERROR_BAD_USAGE, "only a pulled image can have a digest in its name");
    return 0;
}

int image_check_name(const char *name, struct error *err)
{
    struct image_reference reference;

    return image_parse_local_name(&reference, name, err);
}

int image_remove(const char *name, struct error *err)
{
    struct image_reference reference;

    if (image_parse_name(&reference, name, err) < 0)
        return -1;
    return image_store_remove(&(struct image_place){.name = reference.name}, err);
}

static int open_input(const char *path, const char *shown, struct stat *info, struct error *err)
{
    SCOPED_FD int input = strcmp(path, "-") == 0 ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
                                                 : open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY);

    if (input < 0 || fstat(input, info) < 0)
        return fail_errno(err, "cannot open %s", shown);
    if (S_ISCHR(info->st_mode))
        return fail(err, ERROR_BAD_USAGE, "%s is a terminal or a device, not an image", shown);
    return fd_take(&input);
}

json_object *image_import(const char *name, const char *path, const struct image_options *options,
                          struct error *err)
{
    const char *shown = strcmp(path, "-") == 0 ? "standard input" : path;
    struct image_reference reference;
    struct stat info;

    if (image_parse_local_name(&reference, name, err) < 0)
        return NULL;
    SCOPED_FD int input = open_input(path, shown, &info, err);
    if (input < 0)
        return NULL;

    SCOPED_IMAGE_FILES struct image_files files = IMAGE_FILES_NONE;
    SCOPED_JSON json_object *request = json_new_object();
    const struct conversion job = {
        .job = S_ISDIR(info.st_mode) ? CONVERT_FOLDER : CONVERT_ARCHIVE,
        .name = reference.name,
        .request = request,
        .options = options,
        .input = input,
        .cancel = -1,
        .files = &files,
    };
    json_set_text(request, "select", options->select);
    SCOPED_JSON json_object *answer = conversion_run(&job, err);
    SCOPED_JSON json_object *record = conversion_record(answer, "import");
    if (!answer || conversion_take_manifest(record, answer, err) < 0 ||
        conversion_store(reference.name, &files, record, options, err) < 0) {
        error_prefix(err, "cannot import %s", shown);
        return NULL;
    }
    conversion_report_losses(answer, options);
    return TAKE(record);
}
