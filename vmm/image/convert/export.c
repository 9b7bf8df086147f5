#include "vmm/image/convert/export.h"

#include "vmm/base/memory.h"
#include "vmm/base/room.h"
#include "vmm/image/convert/layer_tar.h"
#include "vmm/image/convert/platform.h"
#include "vmm/image/convert/supervisor.h"
#include "vmm/image/convert/tar.h"
#include "vmm/image/reference.h"

#define MEDIA_TYPE(name) "application/vnd.oci.image." name
#define FLUSH_SIZE (256 * KIB)

struct exporter {
    struct converter *converter;
    size_t layer_count;
    struct data_file *layers[LAYERS_MAX];
    struct buffer live[LAYERS_MAX]; /* as in struct layer_tar */
    uint64_t data_size;             /* of the live files */
    json_object *written;           /* a set of the blobs' digests */

    /* A member's name and size come before it. So each layer is made twice: first it is hashed. */
    bool is_hashing;
    struct sha256 hash;
    uint64_t hashed;
    struct buffer out;
    uint64_t out_offset;
};

static void exporter_destroy(struct exporter *exporter)
{
    for (size_t i = 0; i < exporter->layer_count; i++)
        buffer_free(&exporter->live[i]);
    json_release(&exporter->written);
    buffer_free(&exporter->out);
}

static int flush(struct exporter *exporter, struct error *err)
{
    const size_t size = exporter->out.size;

    exporter->out.size = 0;
    supervisor_advance(size / 2);
    if (exporter->is_hashing) {
        sha256_add(&exporter->hash, exporter->out.data, size);
        exporter->hashed += size;
        return 0;
    }
    if (room_write_at(CONVERTER_OUTPUT, exporter->out.data, size, exporter->out_offset,
                      exporter->out_offset) < 0)
        return fail_state_write(err, "cannot write the archive");
    exporter->out_offset += size;
    return 0;
}

static int drain(void *context, struct error *err)
{
    struct exporter *exporter = context;

    return exporter->out.size < FLUSH_SIZE ? 0 : flush(exporter, err);
}

static void note_live(struct name *name, void *context)
{
    struct exporter *exporter = context;
    const struct node *node = name->node;

    if (!node->layer)
        return;
    struct buffer *live = &exporter->live[node->layer->index];
    while (live->size <= node->number)
        buffer_append(live, "", 1);
    if (!live->data[node->number])
        exporter->data_size += TAR_BLOCK + content_data_size(&node->content);
    live->data[node->number] = true;
}

/* Stacks the layers, to learn which of their files the image shows. */
static int find_live(struct exporter *exporter, struct error *err)
{
    struct converter *converter = exporter->converter;
    SCOPED_ROOTFS struct rootfs tree;

    rootfs_init(&tree);
    for (size_t i = 0; i < exporter->layer_count; i++) {
        struct data_file *file = exporter->layers[i] = stack_new_file(&converter->stack);

        file->index = i;
        if (supervisor_open_layer(i, &file->fd, err) < 0 ||
            squash_read(converter, &tree, file, SQUASH_KEPT, err) < 0)
            return -1;
    }
    node_visit(tree.root, note_live, exporter);
    return 0;
}

static void begin_member(struct exporter *exporter, const char *path, mode_t mode, uint64_t size)
{
    static const struct buffer none;
    const struct pax_entry entry = {
        .path = path, .info = {.st_mode = mode, .st_size = (off_t)size}, .attributes = &none};
    SCOPED_PAX_MAP struct pax_map map = {0};

    pax_map_add(&map, 0, size);
    pax_begin_file(&exporter->out, &entry, &map);
}

static void add_member(struct exporter *exporter, const char *path, const char *text, size_t size)
{
    begin_member(exporter, path, S_IFREG | 0644, size);
    buffer_append(&exporter->out, text, size);
    pax_end_file(&exporter->out, size);
}

static json_object *describe(const char *type, const struct sha256_digest *hash, uint64_t size)
{
    SCOPED_FREE char *digest = text_format(DIGEST_PREFIX "%s", hash->hex);
    json_object *descriptor = json_new_object();

    json_set_text(descriptor, "mediaType", type);
    json_set_text(descriptor, "digest", digest);
    json_set_int(descriptor, "size", (int64_t)size);
    return descriptor;
}

static char *blob_path(const struct sha256_digest *hash)
{
    return text_format("blobs/sha256/%s", hash->hex);
}

/* Returns its descriptor. */
static json_object *add_document(struct exporter *exporter, const char *type, json_object *document)
{
    size_t size;
    const char *text = json_format(document, false, &size);
    const struct sha256_digest hash = sha256_of(text, size);
    SCOPED_FREE char *path = blob_path(&hash);

    add_member(exporter, path, text, size);
    return describe(type, &hash, size);
}

static int hash_layer(struct exporter *exporter, const struct layer_tar *tar, struct error *err)
{
    if (flush(exporter, err) < 0)
        return -1;
    exporter->is_hashing = true;
    exporter->hashed = 0;
    sha256_begin(&exporter->hash);
    if (layer_tar_write(tar, err) < 0 || flush(exporter, err) < 0)
        return -1;
    exporter->is_hashing = false;
    return 0;
}

/* Returns its descriptor. */
static json_object *add_layer(struct exporter *exporter, size_t index, struct error *err)
{
    struct data_file *file = stack_new_file(&exporter->converter->stack);
    SCOPED_ROOTFS struct rootfs tree;

    rootfs_init(&tree);
    file->fd = exporter->layers[index]->fd;
    const struct layer_tar tar = {tree.root, &exporter->live[index], &exporter->out, drain,
                                  exporter};
    if (squash_read(exporter->converter, &tree, file, SQUASH_VERBATIM, err) < 0 ||
        hash_layer(exporter, &tar, err) < 0)
        return NULL;

    const struct sha256_digest hash = sha256_end(&exporter->hash);
    SCOPED_FREE char *path = blob_path(&hash);
    if (!json_get_flag(exporter->written, hash.hex)) {
        json_set_flag(exporter->written, hash.hex, true);
        begin_member(exporter, path, S_IFREG | 0644, exporter->hashed);
        if (layer_tar_write(&tar, err) < 0)
            return NULL;
    }
    return describe(MEDIA_TYPE("layer.v1.tar"), &hash, exporter->hashed);
}

/* Tools require a history entry for each layer. The store has no layer for a step that changed
 * nothing, and may have merged others, so the counts are made to agree. */
static void fit_history(json_object *history, size_t layer_count)
{
    size_t found = 0;

    for (size_t i = 0; i < json_length(history); i++) {
        json_object *entry = json_object_array_get_idx(history, i);

        if (!json_get_flag(entry, "empty_layer") && ++found > layer_count)
            json_set_flag(entry, "empty_layer", true);
    }
    for (; found < layer_count; found++) {
        json_object *entry = json_new_object();

        json_set_text(entry, "created_by", "mayfly");
        json_append(history, entry);
    }
}

static void complete_config(json_object *config, json_object *layers)
{
    json_object *rootfs = json_new_object();
    json_object *digests = json_new_array();

    for (size_t i = 0; i < json_length(layers); i++)
        json_append_text(digests, json_get_text(json_object_array_get_idx(layers, i), "digest"));
    json_set_text(rootfs, "type", "layers");
    json_set(rootfs, "diff_ids", digests);
    json_set(config, "rootfs", rootfs);
    json_set_text(config, "architecture", platform_architecture());
    json_set_text(config, "os", "linux");
    fit_history(json_get(config, "history", json_type_array), json_length(layers));
}

static json_object *new_document(const char *type)
{
    json_object *document = json_new_object();

    json_set_int(document, "schemaVersion", 2);
    json_set_text(document, "mediaType", type);
    return document;
}

static void add_documents(struct exporter *exporter, json_object *layers)
{
    json_object *request = exporter->converter->request;
    json_object *config = json_get(request, "config", json_type_object);
    SCOPED_JSON json_object *manifest = new_document(MEDIA_TYPE("manifest.v1+json"));
    SCOPED_JSON json_object *index = new_document(MEDIA_TYPE("index.v1+json"));
    json_object *manifests = json_new_array();
    size_t size;

    complete_config(config, layers);
    json_set(manifest, "config", add_document(exporter, MEDIA_TYPE("config.v1+json"), config));
    json_set(manifest, "layers", json_object_get(layers));
    json_object *entry = add_document(exporter, MEDIA_TYPE("manifest.v1+json"), manifest);
    json_set(entry, "annotations", json_object_get(json_object_object_get(request, "annotations")));
    json_append(manifests, entry);
    json_set(index, "manifests", manifests);
    const char *text = json_format(index, false, &size);
    add_member(exporter, "index.json", text, size);
}

int export_image(struct converter *converter, struct error *err)
{
    static const char layout[] = "{\"imageLayoutVersion\":\"1.0.0\"}";
    SCOPED(exporter_destroy)
    struct exporter exporter = {.converter = converter,
                                .layer_count = converter_parent_layers(converter),
                                .written = json_new_object()};
    SCOPED_JSON json_object *layers = json_new_array();

    if (find_live(&exporter, err) < 0)
        return -1;
    supervisor_expect(exporter.data_size);
    add_member(&exporter, "oci-layout", layout, strlen(layout));
    begin_member(&exporter, "blobs/", S_IFDIR | 0755, 0);
    begin_member(&exporter, "blobs/sha256/", S_IFDIR | 0755, 0);
    for (size_t i = 0; i < exporter.layer_count; i++) {
        json_object *descriptor = add_layer(&exporter, i, err);

        if (!descriptor)
            return -1;
        json_append(layers, descriptor);
    }
    add_documents(&exporter, layers);
    pax_end(&exporter.out);
    return flush(&exporter, err);
}
