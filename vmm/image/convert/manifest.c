#include "vmm/image/convert/manifest.h"

#include <stdio.h>

#include "vmm/base/document.h"
#include "vmm/image/convert/platform.h"
#include "vmm/image/convert/supervisor.h"
#include "vmm/image/reference.h"
#include "vmm/image/settings.h"

#define INDEX_DEPTH_MAX 8

/* A content descriptor, checked. */
struct descriptor {
    const char *digest;
    uint64_t size;
    char file[128];
};

static int parse_descriptor(struct descriptor *descriptor, json_object *object, const char *prefix,
                            struct error *err)
{
    const char *digest = json_get_text(object, "digest");
    const char *hex = image_digest_hex(digest);
    int64_t size;

    if (!hex)
        return fail(err, ERROR_BAD_IMAGE, "'%.200s' is not a SHA-256 digest", digest ? digest : "");
    if (!json_get_int(object, "size", 0, INT64_MAX / IMAGE_LAYERS_MAX, &size))
        return fail(err, ERROR_BAD_IMAGE, "%s is given no valid size", digest);
    descriptor->digest = digest;
    descriptor->size = (uint64_t)size;
    snprintf(descriptor->file, sizeof(descriptor->file), "%s%s", prefix, hex);
    return 0;
}

json_object *manifest_parse(const struct buffer *text, struct error *err)
{
    SCOPED_JSON json_object *document = NULL;

    if (document_parse_utf8(text->data, text->size, &document, err) < 0)
        return NULL;
    if (json_object_is_type(document, json_type_object))
        return TAKE(document);
    error_set(err, ERROR_BAD_IMAGE, "it is not a JSON object");
    return NULL;
}

json_object *manifest_read(struct source *source, const char *name, const char *digest,
                           struct error *err)
{
    SCOPED_BLOB struct blob blob = BLOB_NONE;
    SCOPED_BUFFER struct buffer text = {0};
    json_object *document = NULL;
    int found = source_open(source, name, &blob, err);

    blob.digest = digest;
    if (found == 0)
        error_set(err, ERROR_BAD_IMAGE, "it is missing");
    else if (found > 0 && blob_read_all(&blob, &text, err) == 0)
        document = manifest_parse(&text, err);
    if (!document)
        error_prefix(err, "%.200s", name);
    return document;
}

static json_object *read_described(struct source *source, json_object *object, const char *prefix,
                                   struct error *err)
{
    struct descriptor descriptor;

    if (parse_descriptor(&descriptor, object, prefix, err) < 0)
        return NULL;
    return manifest_read(source, descriptor.file, descriptor.digest, err);
}

int manifest_take_config(struct converter *converter, json_object *config, size_t layer_count,
                         struct error *err)
{
    static const char *const optional[] = {"history", "labels"};
    SCOPED_BUFFER struct buffer platform = {0};

    if (platform_rank(config) == 0) {
        platform_describe(&platform, config);
        return platform_refuse(platform.data, err);
    }
    if (layer_count > IMAGE_LAYERS_MAX)
        return fail(err, ERROR_TOO_LARGE, "the image has more than %d layers", IMAGE_LAYERS_MAX);
    SCOPED_JSON json_object *settings = image_settings_from_config(config);
    /* Running an image needs neither of these, so they give way if the record would not fit. */
    for (size_t i = 0, size; i < ARRAY_LEN(optional); i++) {
        json_format(settings, true, &size);
        if (size > IMAGE_RECORD_MAX / 2 && json_object_object_get(settings, optional[i])) {
            json_object_object_del(settings, optional[i]);
            json_set_flag(converter->answer, "dropped_history", true);
        }
    }
    json_set(converter->answer, "settings", TAKE(settings));
    return 0;
}

static int apply_layer(struct converter *converter, struct source *source, json_object *object,
                       struct error *err)
{
    SCOPED_BLOB struct blob blob = BLOB_NONE;
    struct descriptor layer;

    if (parse_descriptor(&layer, object, source->blobs, err) < 0)
        return -1;
    int found = source_open(source, layer.file, &blob, err);
    blob.digest = layer.digest;
    blob.size = layer.size;
    if (found == 0)
        error_set(err, ERROR_BAD_IMAGE, "it is missing");
    if (found <= 0 || layer_apply(converter, &blob, NULL, TAR_SEALED, err) < 0)
        return fail_within(err, "layer %s", layer.digest);
    return converter_end_layer(converter, err);
}

/* Checks the layers' descriptors, types and total size before any layer is fetched. */
static int check_layers(struct converter *converter, json_object *layers, struct error *err)
{
    uint64_t total = 0;

    for (size_t i = 0; i < json_length(layers); i++) {
        json_object *object = json_object_array_get_idx(layers, i);
        const char *type = json_get_text(object, "mediaType");
        struct descriptor layer;

        if (parse_descriptor(&layer, object, "", err) < 0)
            return -1;
        if (type && (!strstr(type, "tar") || strstr(type, "encrypted")))
            return fail(err, ERROR_BAD_IMAGE, "a layer is of the type %.200s, not a tar", type);
        total += layer.size;
    }
    supervisor_expect(total);
    return budget_check(&converter->budget, total, total, err);
}

static int apply_layers(struct converter *converter, struct source *source, json_object *layers,
                        struct error *err)
{
    for (size_t i = 0; i < json_length(layers); i++) {
        if (apply_layer(converter, source, json_object_array_get_idx(layers, i), err) < 0)
            return -1;
    }
    return 0;
}

/* Puts the layers' digests and sizes in the answer. */
static void list_layers(struct converter *converter, json_object *layers)
{
    json_object *list = json_new_array();

    for (size_t i = 0; i < json_length(layers); i++) {
        json_object *descriptor = json_object_array_get_idx(layers, i);
        json_object *entry = json_new_object();

        json_set_text(entry, "digest", json_get_text(descriptor, "digest"));
        json_set(entry, "size", json_object_get(json_object_object_get(descriptor, "size")));
        json_append(list, entry);
    }
    json_set(converter->answer, "blobs", list);
}

static int apply_image(struct converter *converter, struct source *source, json_object *manifest,
                       struct error *err)
{
    json_object *layers = json_get(manifest, "layers", json_type_array);
    json_object *descriptor = json_get(manifest, "config", json_type_object);
    const char *type = json_get_text(descriptor, "mediaType");

    if (json_get(manifest, "fsLayers", json_type_array))
        return fail(err, ERROR_BAD_IMAGE,
                    "the manifest has Docker's retired schema 1: convert it with 'skopeo copy'");
    if (!descriptor || (!layers && json_object_object_get(manifest, "layers")))
        return fail(err, ERROR_BAD_IMAGE, "the manifest lacks its config or its list of layers");
    if (type && !strstr(type, ".image.") && strcmp(type, "application/octet-stream") != 0)
        return fail(err, ERROR_BAD_IMAGE, "it is an artefact of the type %.200s, not an image",
                    type);

    SCOPED_JSON json_object *config = read_described(source, descriptor, source->blobs, err);
    if (!config || manifest_take_config(converter, config, json_length(layers), err) < 0 ||
        check_layers(converter, layers, err) < 0)
        return -1;
    if (!source->lists_layers)
        return apply_layers(converter, source, layers, err);
    list_layers(converter, layers);
    return 0;
}

/* The first of the entries that fit this host best. */
static json_object *choose_platform(json_object *entries, struct error *err)
{
    SCOPED_BUFFER struct buffer others = {0};
    json_object *best = NULL;
    int best_rank = 0;

    for (size_t i = 0; i < json_length(entries); i++) {
        json_object *entry = json_object_array_get_idx(entries, i);
        json_object *platform = json_get(entry, "platform", json_type_object);
        int rank = platform_rank(platform);

        if (rank == 0)
            platform_describe(&others, platform);
        if (entry && rank > best_rank) {
            best = entry;
            best_rank = rank;
        }
    }
    if (!best && (!others.size || platform_refuse(others.data, err) == 0))
        error_set(err, ERROR_BAD_IMAGE, "the index lists no image");
    return best;
}

int manifest_apply(struct converter *converter, struct source *source, json_object *manifest,
                   struct error *err)
{
    SCOPED_JSON json_object *current = json_object_get(manifest);

    for (int depth = 0; depth < INDEX_DEPTH_MAX; depth++) {
        json_object *entries = json_get(current, "manifests", json_type_array);

        if (!entries)
            return apply_image(converter, source, current, err);
        json_object *entry = choose_platform(entries, err);
        json_object *next = entry ? read_described(source, entry, source->manifests, err) : NULL;
        if (!next)
            return -1;
        if (!json_get_text(converter->answer, "manifest_digest"))
            json_set_text(converter->answer, "manifest_digest", json_get_text(entry, "digest"));
        json_release(&current);
        current = next;
    }
    return fail(err, ERROR_TOO_LARGE, "indexes nest more than %d deep", INDEX_DEPTH_MAX);
}

int manifest_pull(struct converter *converter, struct error *err)
{
    struct source source = {.manifests = "manifests/" DIGEST_PREFIX,
                            .blobs = "blobs/" DIGEST_PREFIX,
                            .lists_layers = true};
    const char *reference = json_get_text(converter->request, "reference");
    const char *known = json_get_text(converter->request, "known");
    SCOPED_BUFFER struct buffer text = {0};
    char name[IMAGE_NAME_MAX];
    char digest[DIGEST_TEXT_SIZE];

    snprintf(name, sizeof(name), "manifests/%s", reference);
    if (source_read(&source, name, &text, err) <= 0)
        return -1;
    snprintf(digest, sizeof(digest), DIGEST_PREFIX "%s", sha256_of(text.data, text.size).hex);
    if (image_digest_hex(reference) && strcmp(reference, digest) != 0)
        return fail(err, ERROR_BAD_IMAGE, "the manifest is corrupt: it has the digest %s", digest);
    json_set_text(converter->answer, "manifest_digest", digest);
    if (known && strcmp(known, digest) == 0) {
        json_set_flag(converter->answer, "unchanged", true);
        return 0;
    }

    SCOPED_JSON json_object *manifest = manifest_parse(&text, err);
    if (!manifest)
        return fail_within(err, "the registry's answer is not a manifest");
    return manifest_apply(converter, &source, manifest, err);
}

int manifest_pull_layers(struct converter *converter, struct error *err)
{
    struct source source = {.blobs = "blobs/" DIGEST_PREFIX};
    json_object *layers = json_get(converter->request, "blobs", json_type_array);

    if (converter_load_parent(converter, json_length(layers) > 0, err) < 0 ||
        check_layers(converter, layers, err) < 0)
        return -1;
    return apply_layers(converter, &source, layers, err);
}
