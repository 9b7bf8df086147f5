/* Images on disk: an OCI layout, the output of `docker save`, or skopeo's "dir" form. */
#include <stdio.h>

#include "vmm/base/document.h"
#include "vmm/image/convert/manifest.h"
#include "vmm/image/convert/supervisor.h"
#include "vmm/image/reference.h"

#define OCI_BLOBS "blobs/sha256/"
#define LISTED_MAX 400

/* Returns an image's names, as an array that the caller frees. */
typedef json_object *names_of(json_object *entry);

static json_object *docker_names(json_object *entry)
{
    json_object *tags = json_get(entry, "RepoTags", json_type_array);

    return tags ? json_object_get(tags) : json_new_array();
}

static json_object *oci_names(json_object *entry)
{
    static const char *const keys[] = {"org.opencontainers.image.ref.name",
                                       "io.containerd.image.name"};
    json_object *annotations = json_get(entry, "annotations", json_type_object);
    json_object *names = json_new_array();

    for (size_t i = 0; i < ARRAY_LEN(keys); i++) {
        if (json_get_text(annotations, keys[i]))
            json_append_text(names, json_get_text(annotations, keys[i]));
    }
    return names;
}

/* Names match if they are equal, are two spellings of one reference, or if one is just the other's
 * tag. */
static bool name_matches(const char *name, const char *wanted)
{
    struct image_reference have;
    struct image_reference want;
    struct error unused;

    if (strcmp(name, wanted) == 0)
        return true;
    if (image_reference_parse(&have, name, &unused) < 0 ||
        image_reference_parse(&want, wanted, &unused) < 0)
        return false;
    return strcmp(have.name, want.name) == 0 || strcmp(name, want.version) == 0 ||
           (have.remote && strcmp(have.version, wanted) == 0);
}

struct selection {
    json_object *matching;
    struct buffer listed; /* names, for a message */
    bool several;
};

static void selection_destroy(struct selection *selection)
{
    json_release(&selection->matching);
    buffer_free(&selection->listed);
}

static void match_entry(struct selection *selection, json_object *entry, json_object *names,
                        const char *wanted)
{
    const char *digest = json_get_text(entry, "digest");
    bool matches = digest && strcmp(digest, wanted) == 0;
    struct buffer *listed = &selection->listed;

    for (size_t i = 0; i < json_length(names); i++) {
        const char *name = json_text(json_object_array_get_idx(names, i));

        matches |= name && name_matches(name, wanted);
        if (name && listed->size < LISTED_MAX)
            buffer_printf(listed, "%s%.200s", listed->size ? ", " : "", name);
    }
    if (matches)
        json_append(selection->matching, json_object_get(entry));
}

/* Entries are one image if they are the same manifest, or one name's platforms. */
static bool are_one_image(json_object *first, json_object *other, names_of *names)
{
    json_object *digest = json_object_object_get(first, "digest");

    if (digest && json_object_equal(digest, json_object_object_get(other, "digest")))
        return true;
    SCOPED_JSON json_object *first_names = names(first);
    SCOPED_JSON json_object *other_names = names(other);
    return json_get(other, "platform", json_type_object) &&
           json_object_equal(first_names, other_names);
}

/* The entries for the image that --select names, or else the only image, or else the one that
 * has the new image's name. */
static json_object *select_entries(struct converter *converter, json_object *entries,
                                   names_of *names, struct error *err)
{
    const char *selected = json_get_text(converter->request, "select");
    const char *wanted = selected ? selected : json_get_text(converter->request, "name");
    SCOPED(selection_destroy) struct selection selection = {.matching = json_new_array()};

    for (size_t i = 0; i < json_length(entries); i++) {
        json_object *entry = json_object_array_get_idx(entries, i);
        SCOPED_JSON json_object *own = names(entry);

        match_entry(&selection, entry, own, wanted);
        if (i > 0 && !selection.several &&
            !are_one_image(json_object_array_get_idx(entries, 0), entry, names))
            selection.several = true;
    }
    if (!selected && !selection.several)
        return json_object_get(entries);

    json_object *matching = selection.matching;
    bool one = json_length(matching) > 0;
    for (size_t i = 1; one && i < json_length(matching); i++)
        one = are_one_image(json_object_array_get_idx(matching, 0),
                            json_object_array_get_idx(matching, i), names);
    if (one)
        return TAKE(selection.matching);
    const char *listed = selection.listed.size ? selection.listed.data : "none has a name";
    if (selected)
        error_set(err, ERROR_BAD_USAGE, "'%s' does not pick out one of its images (%s)", selected,
                  listed);
    else
        error_set(err, ERROR_BAD_USAGE, "it holds several images (%s): choose one with --select",
                  listed);
    return NULL;
}

static int apply_oci(struct converter *converter, struct source *source, struct error *err)
{
    SCOPED_JSON json_object *index = manifest_read(source, "index.json", NULL, err);
    json_object *entries = json_get(index, "manifests", json_type_array);

    if (!index)
        return -1;
    if (json_length(entries) == 0)
        return fail(err, ERROR_BAD_IMAGE, "index.json lists no image");
    json_object *selected = select_entries(converter, entries, oci_names, err);
    if (!selected)
        return -1;
    json_set(index, "manifests", selected);
    source->manifests = source->blobs = OCI_BLOBS;
    return manifest_apply(converter, source, index, err);
}

/* `docker save` names a config, and nowadays a layer, by its digest. */
static const char *digest_in_name(const char *path, char digest[DIGEST_TEXT_SIZE])
{
    const char *name = basename(path);

    if (strncmp(name, DIGEST_PREFIX, strlen(DIGEST_PREFIX)) == 0)
        name += strlen(DIGEST_PREFIX);
    snprintf(digest, DIGEST_TEXT_SIZE, DIGEST_PREFIX "%s", name);
    return image_digest_hex(digest) && strcspn(name, ".") == 64 ? digest : NULL;
}

static int apply_docker_layer(struct converter *converter, struct source *source, const char *path,
                              const char *digest, struct error *err)
{
    SCOPED_BLOB struct blob blob = BLOB_NONE;

    if (!path || !image_digest_hex(digest))
        return fail(err, ERROR_BAD_IMAGE, "a layer has no file name or no SHA-256 digest");
    int found = source_open(source, path, &blob, err);
    if (found == 0)
        error_set(err, ERROR_BAD_IMAGE, "it is missing");
    if (found <= 0 || layer_apply(converter, &blob, digest, TAR_SEALED, err) < 0)
        return fail_within(err, "layer %.200s", path);
    return converter_end_layer(converter, err);
}

static int apply_docker(struct converter *converter, struct source *source, json_object *entries,
                        struct error *err)
{
    SCOPED_JSON json_object *selected = select_entries(converter, entries, docker_names, err);
    char digest[DIGEST_TEXT_SIZE];

    if (!selected)
        return -1;
    json_object *entry = json_object_array_get_idx(selected, 0);
    json_object *layers = json_get(entry, "Layers", json_type_array);
    const char *path = json_get_text(entry, "Config");
    if (!path)
        return fail(err, ERROR_BAD_IMAGE, "manifest.json names no config");

    SCOPED_JSON json_object *config =
        manifest_read(source, path, digest_in_name(path, digest), err);
    if (!config || manifest_take_config(converter, config, json_length(layers), err) < 0)
        return -1;
    json_object *digests =
        json_get(json_get(config, "rootfs", json_type_object), "diff_ids", json_type_array);
    if (json_length(digests) != json_length(layers))
        return fail(err, ERROR_BAD_IMAGE, "manifest.json and the config list different layers");
    supervisor_expect(source->archive.length);
    for (size_t i = 0; i < json_length(layers); i++) {
        if (apply_docker_layer(converter, source, json_text(json_object_array_get_idx(layers, i)),
                               json_text(json_object_array_get_idx(digests, i)), err) < 0)
            return -1;
    }
    return 0;
}

static int has_file(struct source *source, const char *name, struct error *err)
{
    SCOPED_BLOB struct blob blob = BLOB_NONE;

    return source_open(source, name, &blob, err);
}

/* Whether the file exists and contains both strings. The name alone is not enough, since a root
 * file system may have such a file. Parsing would be too strict, since a damaged image must not be
 * mistaken for a root file system. */
static int file_contains_both(struct source *source, const char *name, const char *first,
                              const char *second, struct buffer *text, struct error *err)
{
    buffer_free(text);
    int found = source_read(source, name, text, err);
    if (found < 0 && err->code == ERROR_TOO_LARGE)
        return 0;
    return found <= 0 ? found : strstr(text->data, first) && strstr(text->data, second);
}

static int apply_saved(struct converter *converter, struct source *source,
                       const struct buffer *text, bool has_index, struct error *err)
{
    SCOPED_JSON json_object *list = NULL;

    if (document_parse_utf8(text->data, text->size, &list, err) < 0)
        return fail_within(err, "manifest.json");
    if (!json_object_is_type(list, json_type_array) || json_length(list) == 0)
        return fail(err, ERROR_BAD_IMAGE, "manifest.json lists no image");
    if (apply_docker(converter, source, list, err) == 0)
        return 0;
    /* An archive for several platforms has only one of them in manifest.json. */
    if (has_index && err->code == ERROR_WRONG_ARCHITECTURE)
        return apply_oci(converter, source, err);
    return -1;
}

static int apply_dir(struct converter *converter, struct source *source, const struct buffer *text,
                     struct error *err)
{
    SCOPED_JSON json_object *manifest = manifest_parse(text, err);

    source->manifests = source->blobs = "";
    if (!manifest)
        return fail_within(err, "manifest.json");
    return manifest_apply(converter, source, manifest, err);
}

int layout_apply(struct converter *converter, struct source *source, struct error *err)
{
    SCOPED_BUFFER struct buffer text = {0};
    int oci = has_file(source, "oci-layout", err);
    int found;

    if (oci == 0)
        oci = file_contains_both(source, "index.json", "\"schemaVersion\"", "\"manifests\"", &text,
                                 err);
    if (oci < 0)
        return -1;
    /* Where there are both, `docker load` goes by manifest.json. */
    if ((found =
             file_contains_both(source, "manifest.json", "\"Config\"", "\"Layers\"", &text, err)))
        return found < 0 || apply_saved(converter, source, &text, oci, err) < 0 ? -1 : 1;
    if (oci)
        return apply_oci(converter, source, err) < 0 ? -1 : 1;
    if ((found = file_contains_both(source, "manifest.json", "\"schemaVersion\"",
                                    "\"sha256:", &text, err)))
        return found < 0 || apply_dir(converter, source, &text, err) < 0 ? -1 : 1;
    if ((found = file_contains_both(source, "repositories", "\":{\"", "\"}}", &text, err)) > 0)
        return fail(err, ERROR_BAD_IMAGE,
                    "it is from 'docker save', but has no usable manifest.json");
    return found;
}
