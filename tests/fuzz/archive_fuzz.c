/*
 * The reader of `mayfly snapshot import`. The input is a byte of flags, the first line, the header,
 * and then what the parts hold. Checksums are mended, as an attacker's would be, unless a flag says
 * to take the rest as the whole file. A header that is accepted must be within every limit, must
 * bring no command for the host to run, and must read the same after another export.
 */
#include <unistd.h>

#include "tests/fuzz/fuzz.h"
#include "vmm/base/buffer.h"
#include "vmm/base/fd.h"
#include "vmm/image/record.h"
#include "vmm/image/reference.h"
#include "vmm/sandbox/archive.h"

#define IS_RAW 1

/* A part is cut short where the input ends. */
static void add_part(struct buffer *text, json_object *size, struct input *input)
{
    const struct input part = take_bytes(input, (size_t)MAX(json_object_get_int64(size), 0));

    buffer_append(text, part.data, part.size);
    buffer_append(text, sha256_of(part.data, part.size).bytes, SHA256_SIZE);
}

static void add_parts(struct buffer *text, struct input line, struct input *input)
{
    static const char *const names[] = {"snapshot", "image", "baseline"};
    struct error ignored;
    SCOPED_JSON json_object *about =
        json_parse_object((const char *)line.data, line.size, &ignored);
    json_object *sizes = json_get(about, "sizes", json_type_object);
    json_object *layers = json_get(about, "layers", json_type_array);

    for (size_t i = 0; i < ARRAY_LEN(names); i++)
        add_part(text, json_get(sizes, names[i], json_type_int), input);
    for (size_t i = 0; i < json_length(layers); i++)
        add_part(text, json_object_array_get_idx(layers, i), input);
}

static void make_file(int file, struct input *input)
{
    SCOPED_BUFFER struct buffer text = {0};

    if (!(take8(input) & IS_RAW)) {
        const struct input magic = take_text(input);
        const struct input line = take_text(input);

        buffer_append(&text, magic.data, magic.size);
        buffer_append(&text, "\n", 1);
        buffer_append(&text, line.data, line.size);
        buffer_printf(&text, "\n%s\n", sha256_of(line.data, line.size).hex);
        add_parts(&text, line, input);
    }
    buffer_append(&text, input->data, input->size);
    fill_file(file, text.data, text.size);
    require(lseek(file, 0, SEEK_SET) == 0);
}

static bool is_same(const char *a, const char *b)
{
    return a && b ? !strcmp(a, b) : a == b;
}

static void check_header(const struct archive_header *header)
{
    SCOPED(archive_header_free) struct archive_header again = {0};
    SCOPED_FD int file = memory_file();
    struct image_reference reference;
    struct error err;

    require(vm_size_check(&header->vm_size, &err) == 0);
    require(image_reference_parse(&reference, header->image_name, &err) == 0);
    require(image_digest_hex(json_get_text(header->image_record, "digest")));
    require(!json_object_object_get(header->image_record, "warm_up") &&
            !json_object_object_get(header->image_record, "warm_imports"));
    require(archive_write_header(file, header, &err) == 0 && lseek(file, 0, SEEK_SET) == 0);
    require(archive_read_header(file, &again, &err) == 0 && archive_read_end(file, &err) == 0);
    require(again.vm_size.memory == header->vm_size.memory &&
            again.vm_size.disk == header->vm_size.disk &&
            again.vm_size.cpus == header->vm_size.cpus);
    require(is_same(again.image_name, header->image_name) && is_same(again.user, header->user) &&
            is_same(again.workdir, header->workdir));
    require(json_object_equal(again.image_record, header->image_record));
    require(!memcmp(again.sizes, header->sizes, sizeof(again.sizes)));
    require(header->layer_count <= LAYERS_MAX && archive_image_size(header) <= 64 * GIB);
    require(!memcmp(again.layer_sizes, header->layer_sizes, sizeof(again.layer_sizes)));
}

bool fuzz_one(struct input *input)
{
    SCOPED(archive_header_free) struct archive_header header = {0};
    SCOPED_FD int file = memory_file();
    struct error err = {0};

    make_file(file, input);
    if (archive_read_header(file, &header, &err) < 0) {
        require(err.code == ERROR_BAD_SNAPSHOT || err.code == ERROR_INCOMPATIBLE_SNAPSHOT);
        return refused(&err, ERROR_NONE);
    }
    check_header(&header);
    for (size_t i = 0; i < PART_COUNT + header.layer_count; i++) {
        const uint64_t size = i < PART_COUNT ? header.sizes[i] : header.layer_sizes[i - PART_COUNT];
        SCOPED_FD int part = memory_file();
        struct hashed_copy copy = {file, part, "the file", .to_name = "a part"};

        if (archive_read_part(&copy, size, &err) < 0)
            return refused(&err, ERROR_BAD_SNAPSHOT);
        require((uint64_t)lseek(part, 0, SEEK_CUR) == size);
    }
    return archive_read_end(file, &err) == 0 || refused(&err, ERROR_BAD_SNAPSHOT);
}

void fuzz_seed(void)
{
    seed_number(0, 1);
    seed_bytes("mayfly snapshot 1", sizeof("mayfly snapshot 1"));
    seed_json("{'memory':134217728,'disk':33554432,'cpus':1,'image':'registry.test/app:1',"
              "'image_record':{'digest':'sha256:0123456789abcdef0123456789abcdef0123456789abcdef"
              "0123456789abcdef','env':['A=b'],'user':'app','workdir':'/app','warm_up':['true'],"
              "'warm_imports':'json'},'user':'root','workdir':'/tmp',"
              "'sizes':{'snapshot':2,'image':5,'baseline':0}}");
    seed_bytes("\0vmimage", 8);
    seed_end();

    seed_number(0, 1);
    seed_bytes("mayfly snapshot 2", sizeof("mayfly snapshot 2"));
    seed_json("{'memory':134217728,'disk':33554432,'cpus':1,'image':'app','image_record':{'digest':"
              "'sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef'},"
              "'sizes':{'snapshot':2,'image':5,'baseline':0},'layers':[3,3]}");
    seed_bytes("\0vmstackonetwo", 14);
    seed_end();
}
