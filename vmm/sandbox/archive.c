#include "vmm/sandbox/archive.h"

#include <string.h>

#include "vmm/base/buffer.h"
#include "vmm/base/fd.h"
#include "vmm/engine/snapshot.h"
#include "vmm/image/record.h"
#include "vmm/image/reference.h"
#include "vmm/image/store.h"
#include "vmm/sandbox/spec.h"

#define MAGIC "mayfly snapshot "
/* An export of a flat image stays readable by releases that know no layers. */
#define VERSION_FLAT "1"
#define VERSION_LAYERED "2"
/* An image's record may take half of this. */
#define HEADER_MAX (2 * MIB)
#define IMAGE_SIZE_MAX (64 * GIB)
/* A baseline holds a few disks' worth of text, and its indexes. */
#define BASELINE_DISKS_MAX 4
#define INDEXES_MAX (1 * GIB)

static const char *const part_names[PART_COUNT] = {"snapshot", "image", "baseline"};

#define fail_damaged(err, where) fail(err, ERROR_BAD_SNAPSHOT, "the file is damaged, in %s", where)

void archive_header_free(struct archive_header *header)
{
    json_release(&header->storage);
}

int archive_write_header(int file, const struct archive_header *header, struct error *err)
{
    SCOPED_JSON json_object *about = json_new_object();
    SCOPED_BUFFER struct buffer text = {0};
    json_object *sizes = json_new_object();
    size_t size;

    json_set_int(about, "memory", (int64_t)header->vm_size.memory);
    json_set_int(about, "disk", (int64_t)header->vm_size.disk);
    json_set_int(about, "cpus", header->vm_size.cpus);
    json_set_text(about, "image", header->image_name);
    json_set(about, "image_record", json_copy(header->image_record));
    if (header->source_digest)
        json_set_text(about, "source_digest", header->source_digest);
    json_set_text(about, "user", header->user);
    json_set_text(about, "workdir", header->workdir);
    for (size_t i = 0; i < PART_COUNT; i++)
        json_set_int(sizes, part_names[i], (int64_t)header->sizes[i]);
    json_set(about, "sizes", sizes);
    if (header->layer_count > 0)
        json_set(about, "layers", json_new_array());
    for (size_t i = 0; i < header->layer_count; i++)
        json_append(json_get(about, "layers", json_type_array),
                    json_object_new_int64((int64_t)header->layer_sizes[i]));
    const char *line = json_format(about, false, &size);
    buffer_printf(&text, MAGIC "%s\n%s\n%s\n", header->layer_count ? VERSION_LAYERED : VERSION_FLAT,
                  line, sha256_of(line, size).hex);
    return fd_write_all(file, text.data, text.size) < 0 ? fail_errno(err, "cannot write the file")
                                                        : 0;
}

/* A byte at a time, since the file may be a pipe. Returns 1, or 0 if it has no such line. */
static int read_line(int file, struct buffer *line, size_t limit, struct error *err)
{
    char byte;

    buffer_append(line, "", 0);
    for (ssize_t got; line->size <= limit && (got = fd_read_full(file, &byte, 1)) != 0;) {
        if (got < 0)
            return fail_errno(err, "cannot read the file");
        if (byte == '\n')
            return 1;
        buffer_append(line, &byte, 1);
    }
    return 0;
}

static int read_magic(int file, bool *is_layered, struct error *err)
{
    SCOPED_BUFFER struct buffer line = {0};
    const int found = read_line(file, &line, 2 * strlen(MAGIC), err);

    if (found < 0)
        return -1;
    if (!found || strncmp(line.data, MAGIC, strlen(MAGIC)) != 0)
        return fail(err, ERROR_BAD_SNAPSHOT,
                    "it is not a file from 'mayfly snapshot export'. If it was compressed since, "
                    "decompress it first");
    *is_layered = !strcmp(line.data, MAGIC VERSION_LAYERED);
    if (line.size != strlen(line.data) || !(*is_layered || !strcmp(line.data, MAGIC VERSION_FLAT)))
        return fail(err, ERROR_INCOMPATIBLE_SNAPSHOT, "it is from a later release of mayfly");
    return 0;
}

/* A warm-up is left out: it would be a command that this host runs for the file's author. */
static int rebuild_record(json_object *about, struct error *err)
{
    json_object *given = spec_part(about, "image_record");
    const char *digest = json_get_text(given, "digest");
    SCOPED_JSON json_object *record = json_new_object();

    if (!image_digest_hex(digest) || image_record_apply(record, given, err) < 0)
        return fail_damaged(err, "the image's settings");
    json_object_object_del(record, "warm_up");
    json_object_object_del(record, "warm_imports");
    json_set_int(record, "version", IMAGE_RECORD_VERSION);
    json_set_text(record, "digest", digest);
    json_set(about, "image_record", TAKE(record));
    return 0;
}

static int read_sizes(struct archive_header *header, struct error *err)
{
    const struct vm_size *vm = &header->vm_size;
    const uint64_t limits[PART_COUNT] = {
        [PART_SNAPSHOT] = 2 * (vm->memory + vm->disk) + 2 * SNAPSHOT_SESSION_MAX,
        [PART_IMAGE] = IMAGE_SIZE_MAX,
        [PART_BASELINE] = BASELINE_DISKS_MAX * vm->disk + INDEXES_MAX,
    };

    for (size_t i = 0; i < PART_COUNT; i++) {
        int64_t size;

        if (!json_get_int(spec_part(header->storage, "sizes"), part_names[i], i != PART_BASELINE,
                          (int64_t)limits[i], &size))
            return fail(err, ERROR_BAD_SNAPSHOT, "the size of the file's %s is out of range",
                        part_names[i]);
        header->sizes[i] = (uint64_t)size;
    }
    return 0;
}

uint64_t archive_image_size(const struct archive_header *header)
{
    uint64_t size = header->sizes[PART_IMAGE];

    for (size_t i = 0; i < header->layer_count; i++)
        size += header->layer_sizes[i];
    return size;
}

static int read_layers(struct archive_header *header, struct error *err)
{
    json_object *sizes = json_get(header->storage, "layers", json_type_array);
    const size_t count = json_length(sizes);

    header->source_digest = json_get_text(header->storage, "source_digest");
    if (count < 2 || count > LAYERS_MAX)
        return fail_damaged(err, "the number of its layers");
    for (size_t i = 0; i < count; i++) {
        json_object *item = json_object_array_get_idx(sizes, i);
        const int64_t size =
            json_object_is_type(item, json_type_int) ? json_object_get_int64(item) : 0;

        if (size <= 0 || (uint64_t)size > IMAGE_SIZE_MAX - archive_image_size(header))
            return fail(err, ERROR_BAD_SNAPSHOT, "the size of the file's layers is out of range");
        header->layer_sizes[header->layer_count++] = (uint64_t)size;
    }
    return 0;
}

static bool is_text_or_null(json_object *about, const char *key)
{
    const char *text = json_get_text(about, key);

    return text ? strlen(text) < PATH_MAX : !json_object_object_get(about, key);
}

static int read_members(struct archive_header *header, struct error *err)
{
    json_object *about = header->storage;
    struct image_reference reference;
    int64_t cpus;

    header->vm_size = spec_vm_size(about);
    header->image_name = json_get_text(about, "image");
    header->user = json_get_text(about, "user");
    header->workdir = json_get_text(about, "workdir");
    if (!json_get_int(about, "cpus", 1, VM_CPUS_MAX, &cpus) ||
        vm_size_check(&header->vm_size, err) < 0)
        return fail_damaged(err, "the VM's size");
    if (!header->image_name || image_reference_parse(&reference, header->image_name, err) < 0)
        return fail_damaged(err, "the image's name");
    if (!is_text_or_null(about, "user") || !is_text_or_null(about, "workdir"))
        return fail_damaged(err, "the user or the working directory");
    if (rebuild_record(about, err) < 0)
        return -1;
    header->image_record = spec_part(about, "image_record");
    return read_sizes(header, err);
}

int archive_read_header(int file, struct archive_header *header, struct error *err)
{
    SCOPED_BUFFER struct buffer line = {0};
    SCOPED_BUFFER struct buffer checksum = {0};
    bool is_layered;

    *header = (struct archive_header){0};
    if (read_magic(file, &is_layered, err) < 0)
        return -1;
    int found = read_line(file, &line, HEADER_MAX, err);
    if (found > 0)
        found = read_line(file, &checksum, 2 * SHA256_SIZE, err);
    if (found < 0)
        return -1;
    if (!found || strcmp(checksum.data, sha256_of(line.data, line.size).hex) != 0 ||
        !(header->storage = json_parse_object(line.data, line.size, err)))
        return fail_damaged(err, "its header");
    if (read_members(header, err) < 0)
        return -1;
    return is_layered ? read_layers(header, err) : 0;
}

int archive_write_part(struct hashed_copy *copy, uint64_t size, struct error *err)
{
    if (hashed_copy(copy, size, err) < 0)
        return -1;
    if (fd_write_all(copy->to, copy->digest.bytes, SHA256_SIZE) < 0)
        return fail_errno(err, "cannot write %s", copy->to_name);
    return 0;
}

int archive_read_part(struct hashed_copy *copy, uint64_t size, struct error *err)
{
    unsigned char checksum[SHA256_SIZE];

    if (hashed_copy(copy, size, err) < 0)
        return -1;
    const ssize_t got = fd_read_full(copy->from, checksum, sizeof(checksum));
    if (got < 0)
        return fail_errno(err, "cannot read %s", copy->from_name);
    if (got < SHA256_SIZE)
        return fail(err, ERROR_BAD_SNAPSHOT, "%s is cut short", copy->from_name);
    return memcmp(checksum, copy->digest.bytes, SHA256_SIZE) ? fail_damaged(err, copy->to_name) : 0;
}

int archive_read_end(int file, struct error *err)
{
    char byte;
    const ssize_t got = fd_read_full(file, &byte, 1);

    if (got < 0)
        return fail_errno(err, "cannot read the file");
    return got ? fail_damaged(err, "what follows its end") : 0;
}
