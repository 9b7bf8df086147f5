#include "vmm/image/export.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/random.h"
#include "vmm/image/conversion.h"
#include "vmm/image/private.h"
#include "vmm/image/settings.h"
#include "vmm/image/store.h"

/* As `docker save` names an image: by its tag, and by its full name if that is a valid one. */
static json_object *annotate(const struct image_reference *reference)
{
    const bool has_tag = !image_digest_hex(reference->version);
    SCOPED_FREE char *full =
        text_format("%s/%s:%s", reference->registry, reference->repository, reference->version);
    json_object *annotations = json_new_object();

    if (has_tag && !strpbrk(reference->repository, "ABCDEFGHIJKLMNOPQRSTUVWXYZ"))
        json_set_text(annotations, "io.containerd.image.name", full);
    json_set_text(annotations, "org.opencontainers.image.ref.name",
                  has_tag ? reference->version : "latest");
    return annotations;
}

/* Writes the archive to files->output. */
static int convert(const struct image *image, const struct image_reference *reference,
                   struct image_files *files, bool show_progress, struct error *err)
{
    /* The image was within its limits when it was stored. */
    const struct image_options options = {.max_size = UINT64_MAX, .show_progress = show_progress};
    SCOPED_JSON json_object *request = json_new_object();
    json_object *config = image_settings_to_config(image->record);
    const char *created = json_get_text(image->record, "created");
    const struct conversion job = {.job = CONVERT_EXPORT,
                                   .name = reference->name,
                                   .request = request,
                                   .options = &options,
                                   .input = -1,
                                   .cancel = -1,
                                   .files = files};

    if (created)
        json_set_text(config, "created", created);
    json_set(request, "config", config);
    json_set(request, "annotations", annotate(reference));
    SCOPED_JSON json_object *answer =
        image_files_borrow(files, image, err) < 0 ? NULL : conversion_run(&job, err);
    return answer ? 0 : -1;
}

/* Sets *file to a file with no name beside `path`, so that an export that is killed leaves nothing.
 * It stays -1 if the archive has to be copied to `path`: a link, a pipe, or a file on NFS. */
static int open_unnamed(const char *path, int *file, struct error *err)
{
    SCOPED_FREE char *copy = text_copy(path);
    struct stat info;

    if (stat(path, &info) == 0 && S_ISDIR(info.st_mode))
        return fail(err, ERROR_BAD_USAGE, "%s is a folder", path);
    if (lstat(path, &info) == 0 && !S_ISREG(info.st_mode))
        return 0;
    *file = open(dirname(copy), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    return *file < 0 && errno != EOPNOTSUPP ? fail_errno(err, "cannot write %s", path) : 0;
}

static int give_name(int file, const char *path, struct error *err)
{
    SCOPED_FREE char *copy = text_copy(path);
    char suffix[17];

    random_hex(suffix, sizeof(suffix) - 1);
    SCOPED_FREE char *draft = text_format("%s/.mayfly-%s", dirname(copy), suffix);
    if (fsync(file) == 0 &&
        linkat(AT_FDCWD, fd_path(file).text, AT_FDCWD, draft, AT_SYMLINK_FOLLOW) == 0 &&
        rename(draft, path) == 0)
        return 0;
    error_set_errno(err, "cannot write %s", path);
    unlink(draft);
    return -1;
}

/* A NULL path is standard output. */
static int copy_out(int archive, const char *path, struct error *err)
{
    SCOPED_FD int out = path ? open(path, O_WRONLY | O_CREAT | O_TRUNC | O_NOCTTY | O_CLOEXEC, 0600)
                             : fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);
    char chunk[64 * KIB];
    ssize_t count = out < 0 ? -1 : 1;

    for (off_t at = 0; count > 0; at += count) {
        count = pread(archive, chunk, sizeof(chunk), at);
        if (count > 0 && fd_write_all(out, chunk, (size_t)count) < 0)
            count = -1;
    }
    return count < 0 ? fail_errno(err, "cannot write %s", path ? path : "to standard output") : 0;
}

int image_export(const char *name, const char *path, const struct image_options *options,
                 struct error *err)
{
    SCOPED_IMAGE struct image image = IMAGE_NONE;
    SCOPED_IMAGE_FILES struct image_files files = IMAGE_FILES_NONE;
    const bool is_stdout = strcmp(path, "-") == 0;
    struct image_reference reference;

    if (is_stdout && isatty(STDOUT_FILENO))
        return fail(err, ERROR_BAD_USAGE,
                    "standard output is a terminal: name a file, or redirect it");
    if (image_reference_parse(&reference, name, err) < 0 ||
        (options->owner ? image_private_open(&image, options->owner, name, err)
                        : image_open(&image, name, err)) < 0 ||
        (!is_stdout && open_unnamed(path, &files.output, err) < 0))
        return -1;
    const bool is_in_place = files.output >= 0;
    if (!image_store_intact(&image))
        return fail(err, ERROR_BAD_IMAGE, "cannot export '%s': it no longer has its digest", name);
    if (convert(&image, &reference, &files, options->show_progress, err) < 0)
        return fail_within(err, "cannot export '%s'", name);
    return is_in_place ? give_name(files.output, path, err)
                       : copy_out(files.output, is_stdout ? NULL : path, err);
}
