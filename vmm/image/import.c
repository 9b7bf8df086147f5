#include "vmm/image/import.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/spawner.h"
#include "vmm/image/conversion.h"
#include "vmm/image/pull_lock.h"
#include "vmm/image/record.h"
#include "vmm/image/reference.h"
#include "vmm/image/store.h"

static int parse_name(struct image_reference *reference, const char *name, struct error *err)
{
    if (image_reference_parse(reference, name, err) < 0)
        return -1;
    if (strcmp(reference->name, IMAGE_DEFAULT) == 0)
        return fail(err, ERROR_BAD_USAGE,
                    "the image '" IMAGE_DEFAULT "' ships with mayfly, and cannot be replaced or "
                    "removed");
    return 0;
}

/* A digest in a name identifies exact content, which only a pull can verify. */
static int parse_local_name(struct image_reference *reference, const char *name, struct error *err)
{
    if (parse_name(reference, name, err) < 0)
        return -1;
    if (image_digest_hex(reference->version))
        return fail(err, ERROR_BAD_USAGE, "only a pulled image can have a digest in its name");
    return 0;
}

int image_check_name(const char *name, struct error *err)
{
    struct image_reference reference;

    return parse_local_name(&reference, name, err);
}

int image_remove(const char *name, struct error *err)
{
    struct image_reference reference;

    return parse_name(&reference, name, err) < 0 ? -1 : image_store_remove(reference.name, err);
}

static void report_losses(json_object *answer, const struct image_options *options)
{
    char message[128];
    int64_t count;

    if (!options->notice || !json_get_int(answer, "dropped_attributes", 1, INT64_MAX, &count))
        return;
    snprintf(message, sizeof(message),
             "left out %" PRId64 " ACLs or extended attributes of a kind that images cannot hold",
             count);
    options->notice(message);
}

/* Runs the converter, and stores the image with the validated parts of its answer. `earlier` is the
 * record of the base, or of the image that job->known came from. */
static json_object *convert_and_store(struct conversion *job, const char *origin,
                                      json_object *earlier, struct error *err)
{
    SCOPED_FD int root = image_store_scratch(err);
    SCOPED_JSON json_object *answer = root < 0 ? NULL : conversion_run(job, root, err);
    SCOPED_JSON json_object *record = json_new_object();
    const char *manifest = json_get_text(answer, "manifest_digest");
    int64_t files;

    if (!answer)
        return NULL;
    if (json_get_flag(answer, "unchanged"))
        return json_object_get(earlier);
    json_set_text(record, "name", job->reference->name);
    json_set_text(record, "origin", origin);
    if (image_digest_hex(manifest))
        json_set_text(record, "manifest_digest", manifest);
    if (json_get_int(answer, "files", 0, IMAGE_ENTRIES_MAX + 1, &files))
        json_set_int(record, "files", files);
    if (image_record_apply(record, job->source == FROM_CHANGES ? earlier : answer, err) < 0 ||
        image_record_apply(record, job->options->settings, err) < 0 ||
        image_store_commit(root, record, err) < 0)
        return NULL;
    report_losses(answer, job->options);
    return TAKE(record);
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

    if (parse_local_name(&reference, name, err) < 0)
        return NULL;
    SCOPED_FD int input = open_input(path, shown, &info, err);
    if (input < 0)
        return NULL;

    struct conversion job = {
        .source = S_ISDIR(info.st_mode) ? FROM_FOLDER : FROM_ARCHIVE,
        .reference = &reference,
        .options = options,
        .input = input,
        .cancel = -1,
    };
    json_object *record = convert_and_store(&job, "import", NULL, err);
    if (!record)
        error_prefix(err, "cannot import %s", shown);
    return record;
}

json_object *image_derive(const char *name, const struct image *base, int layer,
                          const struct image_options *options, struct error *err)
{
    struct image_reference reference;
    struct conversion job = {
        .source = FROM_CHANGES,
        .reference = &reference,
        .options = options,
        .input = layer,
        .base = base->root,
        .cancel = -1,
    };

    if (parse_local_name(&reference, name, err) < 0)
        return NULL;
    json_object *record = convert_and_store(&job, "build", base->record, err);
    if (!record)
        error_prefix(err, "cannot build '%s'", name);
    return record;
}

/* Whether the stored image is intact and just as the registry gave it. */
static bool is_unmodified_pull(const struct image *image)
{
    const char *origin = json_get_text(image->record, "origin");

    return origin && strcmp(origin, "pull") == 0 && image_store_intact(image);
}

static json_object *pull(const char *name, const struct image_options *options, int cancel,
                         struct error *err)
{
    struct image_reference reference;
    SCOPED_IMAGE struct image present = IMAGE_NONE;
    struct conversion job = {
        .source = FROM_REGISTRY, .reference = &reference, .options = options, .cancel = cancel};

    if (parse_name(&reference, name, err) < 0)
        return NULL;
    if (strpbrk(reference.repository, "ABCDEFGHIJKLMNOPQRSTUVWXYZ") || image_digest_hex(name)) {
        error_set(err, ERROR_BAD_USAGE, "'%s' is not a name that a registry can have", name);
        return NULL;
    }
    if (image_store_open(&present, reference.name, err) == 0 && is_unmodified_pull(&present))
        job.known = json_get_text(present.record, "manifest_digest");
    json_object *record = convert_and_store(&job, "pull", present.record, err);
    if (!record)
        error_prefix(err, "cannot pull %s", name);
    return record;
}

json_object *image_pull(const char *name, const struct image_options *options, struct error *err)
{
    return pull(name, options, -1, err);
}

/* Pulls the image, unless another caller is pulling it. */
static int pull_once(struct image *image, const char *name, const struct image_reference *reference,
                     const struct pull_settings *settings, struct error *err)
{
    const struct image_options options = {.show_progress = settings->show_progress};
    SCOPED_PULL_LOCK struct pull_lock lock = PULL_LOCK_NONE;

    if (pull_lock_take(&lock, reference->name, settings->cancel, err) < 0)
        return -1;
    if (image_open(image, name, err) == 0)
        return 0;
    SCOPED_JSON json_object *record = pull(name, &options, settings->cancel, err);
    if (!record && err->code != ERROR_INTERRUPTED)
        pull_lock_fail(&lock, err);
    return record ? image_open(image, name, err) : -1;
}

/* The image's own lock is taken last, so that no other queue waits for this one. The first lock
 * lets this queue's callers for one image share a failure. No image has a space in its name. */
static int pull_in_turn(struct image *image, const char *name,
                        const struct image_reference *reference,
                        const struct pull_settings *settings, struct error *err)
{
    SCOPED_FREE char *queue_name = text_format("%s ", settings->queue);
    SCOPED_FREE char *place_name = text_format("%s %s", settings->queue, reference->name);
    SCOPED_PULL_LOCK struct pull_lock place = PULL_LOCK_NONE;
    SCOPED_PULL_LOCK struct pull_lock turn = PULL_LOCK_NONE;

    if (pull_lock_take(&place, place_name, settings->cancel, err) < 0)
        return -1;
    if (image_open(image, name, err) == 0)
        return 0;
    if (pull_lock_take(&turn, queue_name, settings->cancel, err) == 0 &&
        pull_once(image, name, reference, settings, err) == 0)
        return 0;
    if (err->code != ERROR_INTERRUPTED)
        pull_lock_fail(&place, err);
    return -1;
}

int image_open_or_pull(struct image *image, const char *name, const struct pull_settings *settings,
                       struct error *err)
{
    struct image_reference reference;
    struct error unused;

    if (image_open(image, name, err) == 0)
        return 0;
    if (err->code != ERROR_IMAGE_NOT_FOUND ||
        image_reference_parse(&reference, name, &unused) < 0 || !reference.remote)
        return -1;
    if (!spawner_is_attached())
        return settings->queue ? pull_in_turn(image, name, &reference, settings, err)
                               : pull_once(image, name, &reference, settings, err);
    struct spawner_call call =
        SPAWNER_CALL(SPAWNER_PULL, {name, settings->queue}, .cancel = &settings->cancel);
    return spawner_call(&call, err) < 0 ? -1 : image_open(image, name, err);
}
