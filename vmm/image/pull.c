/*
 * Pulling an image, without fetching the layers that the store has.
 *
 * One converter reads the manifest, and another the layers. The second has seen nothing but blobs,
 * each checked against its digest. A stored layer that it makes is labelled with a "source": a hash
 * of the registry's name, and of the digests of all the blobs up to there. A later pull reuses the
 * layer only if its own blobs give that source. So a blob that takes over a converter can spoil
 * only the images that list it.
 *
 * A digest is no secret. So before one repository gets another's layers, the registry must confirm
 * that it has their blobs. It must also do so for a caller that brings its own password. Layers
 * from another registry, or from an import, are never reused.
 */
#include <errno.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/spawner.h"
#include "vmm/image/conversion.h"
#include "vmm/image/pull_lock.h"
#include "vmm/image/record.h"
#include "vmm/image/store.h"

struct pull {
    const struct image_reference *reference;
    const struct image_options *options;
    int cancel;
    struct fetcher fetcher;

    json_object *manifest;    /* the first converter's answer */
    json_object *descriptors; /* of its blobs, checked */
    json_object *sources;     /* an object from each blob's source to its position, from 1 */
    struct wanted_blob *blobs;

    struct image donor; /* the stored image whose lower layers are reused */
    size_t reused;      /* how many blobs those stand for */
    struct image_files files;
};

static void pull_destroy(struct pull *pull)
{
    fetcher_stop(&pull->fetcher);
    json_release(&pull->manifest);
    json_release(&pull->descriptors);
    json_release(&pull->sources);
    free(pull->blobs);
    image_files_close(&pull->files);
    image_close(&pull->donor);
}

static struct conversion new_job(struct pull *pull, enum converter_job job, json_object *request)
{
    return (struct conversion){.job = job,
                               .name = pull->reference->name,
                               .request = request,
                               .options = pull->options,
                               .input = -1,
                               .cancel = pull->cancel,
                               .files = &pull->files,
                               .fetcher = &pull->fetcher};
}

/* `known` is the digest of a manifest that need not be read again, or NULL. */
static int read_manifest(struct pull *pull, const char *known, struct error *err)
{
    SCOPED_JSON json_object *request = json_new_object();
    const struct conversion job = new_job(pull, CONVERT_MANIFEST, request);

    json_set_text(request, "reference", pull->reference->version);
    json_set_text(request, "known", known);
    pull->manifest = conversion_run(&job, err);
    image_files_close(&pull->files);
    return pull->manifest ? 0 : -1;
}

/* Only checked digests and sizes pass from the first converter to the second. */
static int list_blobs(struct pull *pull, struct error *err)
{
    json_object *listed = json_get(pull->manifest, "blobs", json_type_array);
    const char *registry = pull->reference->registry;
    struct sha256_digest source = sha256_of(registry, strlen(registry));
    int64_t size;

    if (!listed || json_length(listed) > IMAGE_LAYERS_MAX)
        return fail(err, ERROR_BAD_IMAGE, "the converter made no image");
    pull->descriptors = json_new_array();
    pull->sources = json_new_object();
    pull->blobs = memory_new(json_length(listed), sizeof(*pull->blobs));
    for (size_t i = 0; i < json_length(listed); i++) {
        json_object *given = json_object_array_get_idx(listed, i);
        const char *digest = json_get_text(given, "digest");

        if (!image_digest_hex(digest) || !json_get_int(given, "size", 0, INT64_MAX, &size))
            return fail(err, ERROR_BAD_IMAGE, "the converter made no image");
        SCOPED_FREE char *chain = text_format("%s %s", source.hex, digest);
        json_object *descriptor = json_new_object();
        source = sha256_of(chain, strlen(chain));
        json_set_text(descriptor, "digest", digest);
        json_set_int(descriptor, "size", size);
        json_append(pull->descriptors, descriptor);
        json_set_int(pull->sources, source.hex, (int64_t)i + 1);
        pull->blobs[i] = (struct wanted_blob){digest, source};
    }
    return 0;
}

/* The lower layers of a stored image, and how many of the pull's blobs they stand for. */
struct match {
    json_object *record;
    size_t layers;
    size_t blobs;
    bool is_same_repository;
};

static bool is_same_repository(const struct pull *pull, json_object *record)
{
    const char *origin = json_get_text(record, "origin");
    struct image_reference reference;
    struct error unused;

    return origin && strcmp(origin, "pull") == 0 &&
           image_reference_parse(&reference, json_get_text(record, "name"), &unused) == 0 &&
           strcmp(reference.repository, pull->reference->repository) == 0;
}

/* The match that stands for the most blobs, up to `blobs_max`. */
static struct match find_match(const struct pull *pull, json_object *records, size_t blobs_max)
{
    struct match best = {0};

    for (size_t i = 0; i < json_length(records); i++) {
        json_object *record = json_object_array_get_idx(records, i);
        json_object *layers = json_get(record, "layers", json_type_array);

        for (size_t j = 0; j < json_length(layers); j++) {
            const char *source = json_get_text(json_object_array_get_idx(layers, j), "source");
            int64_t blobs;

            if (source &&
                json_get_int(pull->sources, source, (int64_t)best.blobs, (int64_t)blobs_max,
                             &blobs) &&
                ((size_t)blobs > best.blobs || !best.is_same_repository))
                best =
                    (struct match){record, j + 1, (size_t)blobs, is_same_repository(pull, record)};
        }
    }
    return best;
}

/* Returns 1 if the registry says that the repository has the blob, and 0 if not. */
static int repository_has(struct pull *pull, const char *digest, struct error *err)
{
    SCOPED_FREE char *name = text_format("exists/%s", digest);
    SCOPED_FD int answer = -1;
    char byte;

    if (fetcher_open(&pull->fetcher, name, &answer, err) < 0)
        return -1;
    struct pollfd waits[] = {
        {pull->cancel, POLLIN, 0}, {pull->fetcher.socket, POLLIN, 0}, {answer, POLLIN, 0}};
    if (TEMP_FAILURE_RETRY(poll(waits, ARRAY_LEN(waits), -1)) < 0)
        return fail_errno(err, "cannot wait for the registry client");
    if (waits[0].revents)
        return fail_pull_interrupted(err);
    return waits[1].revents ? fetcher_failure(&pull->fetcher, err) : read(answer, &byte, 1) == 1;
}

/* A match that has been removed or damaged is not reused, and then every blob is fetched. */
static void take_match(struct pull *pull, const struct match *match)
{
    struct image_files *files = &pull->files;
    struct error ignored;

    pull->donor.record = json_object_get(match->record);
    bool is_usable = match->record && image_record_read(&pull->donor, &ignored) == 0 &&
                     image_store_open_files(&pull->donor, &ignored) == 0 &&
                     image_files_borrow(files, &pull->donor, &ignored) == 0 &&
                     match->layers <= files->count;
    for (size_t i = 0; is_usable && i < match->layers; i++)
        is_usable = image_file_is_intact(&files->layers[i]);
    files->count = is_usable ? match->layers : 0;
    pull->reused = is_usable ? match->blobs : 0;
}

static int reuse_layers(struct pull *pull, struct error *err)
{
    SCOPED_JSON json_object *records = image_store_list(err);
    const char *owner = pull->options->owner;
    SCOPED_JSON json_object *own = records && owner ? image_store_list_private(owner, err) : NULL;

    if (!records || (owner && !own))
        return -1;
    for (size_t i = 0; i < json_length(own); i++)
        json_append(records, json_object_get(json_object_array_get_idx(own, i)));
    struct match match = find_match(pull, records, json_length(pull->descriptors));
    for (size_t i = 0; i < match.blobs && (pull->options->fetch.user || !match.is_same_repository);
         i++) {
        const int has = repository_has(pull, pull->blobs[i].digest, err);

        if (has < 0)
            return -1;
        if (!has)
            match = find_match(pull, records, i);
    }
    take_match(pull, &match);
    return 0;
}

static json_object *convert_blobs(struct pull *pull, struct error *err)
{
    SCOPED_JSON json_object *request = json_new_object();
    struct conversion job = new_job(pull, CONVERT_BLOBS, request);
    json_object *wanted = json_new_array();

    for (size_t i = pull->reused; i < json_length(pull->descriptors); i++)
        json_append(wanted, json_object_get(json_object_array_get_idx(pull->descriptors, i)));
    json_set(request, "blobs", wanted);
    job.blobs = pull->blobs + pull->reused;
    job.blob_count = json_length(wanted);
    return conversion_run(&job, err);
}

/* The manifest's digest, if the stored image is intact and just as the registry gave it. */
static const char *find_known(struct image *present, const struct pull *pull)
{
    const struct image_place place = {.name = pull->reference->name, .owner = pull->options->owner};
    struct error ignored;

    if (image_store_open(present, &place, &ignored) < 0 ||
        !is_same_repository(pull, present->record) || !image_store_intact(present))
        return NULL;
    return json_get_text(present->record, "manifest_digest");
}

static json_object *pull_and_store(struct pull *pull, struct error *err)
{
    SCOPED_IMAGE struct image present = IMAGE_NONE;
    const char *known = find_known(&present, pull);

    if (fetcher_start_with(&pull->fetcher, pull->reference, &pull->options->fetch, err) < 0 ||
        read_manifest(pull, known, err) < 0)
        return NULL;
    if (known && json_get_flag(pull->manifest, "unchanged"))
        return fetcher_finish(&pull->fetcher, pull->cancel, err) < 0 ? NULL : TAKE(present.record);
    if (list_blobs(pull, err) < 0 || reuse_layers(pull, err) < 0)
        return NULL;

    SCOPED_JSON json_object *answer = convert_blobs(pull, err);
    SCOPED_JSON json_object *record = conversion_record(answer, "pull");
    if (!answer || fetcher_finish(&pull->fetcher, pull->cancel, err) < 0 ||
        conversion_take_manifest(record, pull->manifest, err) < 0 ||
        conversion_store(pull->reference->name, &pull->files, record, pull->options, err) < 0)
        return NULL;
    conversion_report_losses(pull->manifest, pull->options);
    conversion_report_losses(answer, pull->options);
    return TAKE(record);
}

json_object *image_pull(const char *name, const struct image_options *options, struct error *err)
{
    struct image_reference reference;
    SCOPED(pull_destroy)
    struct pull pull = {.reference = &reference,
                        .options = options,
                        .cancel = options->cancel ? *options->cancel : -1,
                        .fetcher = FETCHER_NONE,
                        .donor = IMAGE_NONE,
                        .files = IMAGE_FILES_NONE};

    if (image_parse_name(&reference, name, err) < 0)
        return NULL;
    if (strpbrk(reference.repository, "ABCDEFGHIJKLMNOPQRSTUVWXYZ") || image_digest_hex(name)) {
        error_set(err, ERROR_BAD_USAGE, "'%s' is not a name that a registry can have", name);
        return NULL;
    }
    json_object *record = pull_and_store(&pull, err);
    if (!record)
        error_prefix(err, "cannot pull %s", name);
    return record;
}

/* Pulls the image, unless another caller is pulling it. */
static int pull_once(struct image *image, const char *name, const struct image_reference *reference,
                     const struct pull_settings *settings, struct error *err)
{
    const struct image_options options = {.show_progress = settings->show_progress,
                                          .fetch = settings->fetch,
                                          .cancel = &settings->cancel};
    SCOPED_PULL_LOCK struct pull_lock lock = PULL_LOCK_NONE;

    if (pull_lock_take(&lock, reference->name, settings->cancel, err) < 0)
        return -1;
    if (image_open(image, name, err) == 0)
        return 0;
    SCOPED_JSON json_object *record = image_pull(name, &options, err);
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
