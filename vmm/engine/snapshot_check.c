/* The reader of snapshot files, which are hostile. A monitor is given only what passes here. */
#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <zlib.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/engine/arch.h"
#include "vmm/engine/check_stamp.h"
#include "vmm/engine/snapshot_base.h"
#include "vmm/engine/snapshot_format.h"

/* A multiple of the size of an extent. */
#define CHUNK_SIZE (240 * KIB)

static const char *const section_names[SECTION_COUNT] = {
    [SECTION_DISK] = "its disk",
    [SECTION_DISK_INDEX] = "its disk's index",
    [SECTION_SESSION] = "its session's state",
    [SECTION_MEMORY] = "its memory",
    [SECTION_MEMORY_INDEX] = "its memory's index",
    [SECTION_MACHINE] = "its machine's state",
};

uint32_t snapshot_header_checksum(const struct snapshot_header *header)
{
    const size_t start = offsetof(struct snapshot_header, version);

    return (uint32_t)crc32_z(0, (const Bytef *)header + start, sizeof(*header) - start);
}

uint64_t snapshot_section_offset(const struct snapshot_header *header,
                                 enum snapshot_section section)
{
    uint64_t offset = SNAPSHOT_HEADER_COPIES * sizeof(*header);

    for (unsigned i = 0; i < section; i++)
        offset += header->sections[i].size;
    return offset;
}

static bool has_memory(const struct snapshot_header *header)
{
    return header->sections[SECTION_MACHINE].size > 0;
}

/* A file that ends early, or that the host's disk has lost, is damaged. */
static int fail_read(const char *part, struct error *err)
{
    if (errno == ENODATA || errno == EIO || errno == EBADMSG)
        return fail_damaged(err, part);
    return fail_errno(err, "cannot read the snapshot");
}

static bool is_within_limits(const struct snapshot_header *header)
{
    const struct vm_size vm_size = {header->memory, header->disk, header->cpus};
    const uint64_t memory = has_memory(header) ? header->memory : 0;
    const uint64_t limits[SECTION_COUNT] = {
        [SECTION_DISK] = header->disk,
        [SECTION_DISK_INDEX] = header->disk / SAVE_PAGE * sizeof(struct saved_extent),
        [SECTION_SESSION] = SNAPSHOT_SESSION_MAX,
        [SECTION_MEMORY] = memory ? memory + SNAPSHOT_ALIGNMENT : 0,
        [SECTION_MEMORY_INDEX] = memory / SAVE_PAGE * sizeof(struct saved_extent),
        [SECTION_MACHINE] = SNAPSHOT_STATE_MAX,
    };
    const char *digest = header->image_digest;
    struct error ignored;

    for (unsigned i = 0; i < SECTION_COUNT; i++) {
        if (header->sections[i].size > limits[i])
            return false;
    }
    return vm_size_check(&vm_size, &ignored) == 0 && header->memory % MIB == 0 &&
           header->disk % MIB == 0 && header->has_base <= has_memory(header) &&
           digest[sizeof(header->image_digest) - 1] == '\0' && !strncmp(digest, "sha256:", 7) &&
           strspn(digest + 7, "0123456789abcdef") == 64;
}

/* A later release may set one, for something that a reader must understand. */
static bool has_unknown_field(const struct snapshot_header *header)
{
    uint32_t bits = 0;

    for (size_t i = 0; i < sizeof(header->unused); i++)
        bits |= header->unused[i];
    for (unsigned i = 0; i < SECTION_COUNT; i++)
        bits |= header->sections[i].unused;
    return bits != 0;
}

static int read_copy(int file, size_t copy, struct snapshot_header *header, struct error *err)
{
    if (fd_read_at(file, header, sizeof(*header), copy * sizeof(*header)) < 0)
        return fail_read("its header", err);
    if (memcmp(header->magic, SNAPSHOT_MAGIC, sizeof(header->magic)) != 0 ||
        header->checksum != snapshot_header_checksum(header))
        return fail_damaged(err, "its header");
    if (header->version != SNAPSHOT_VERSION)
        return fail(err, ERROR_INCOMPATIBLE_SNAPSHOT,
                    "the snapshot has version %u of the format, and this mayfly reads version %d: "
                    "upgrade mayfly",
                    header->version, SNAPSHOT_VERSION);
    if (has_unknown_field(header))
        return fail(err, ERROR_INCOMPATIBLE_SNAPSHOT,
                    "the snapshot uses a feature of a later release: upgrade mayfly");
    return is_within_limits(header) ? 0 : fail_damaged(err, "its header");
}

int snapshot_read_header(int file, bool either_copy, struct snapshot_header *header,
                         struct error *err)
{
    struct snapshot_header second;

    if (read_copy(file, 0, header, err) < 0)
        return either_copy && err->code == ERROR_BAD_SNAPSHOT ? read_copy(file, 1, header, err)
                                                              : -1;
    if (either_copy)
        return 0;
    if (read_copy(file, 1, &second, err) < 0)
        return -1;
    return memcmp(header, &second, sizeof(second)) ? fail_damaged(err, "its header") : 0;
}

int snapshot_describe(int file, struct snapshot_info *info, struct error *err)
{
    struct snapshot_header header;

    if (snapshot_read_header(file, true, &header, err) < 0)
        return -1;
    *info = (struct snapshot_info){.vm_size = {header.memory, header.disk, header.cpus},
                                   .has_memory = has_memory(&header),
                                   .has_base = header.has_base};
    memcpy(info->image_digest, header.image_digest, sizeof(info->image_digest));
    return 0;
}

/* How far the check of an index has come. */
struct index_check {
    uint64_t limit;    /* the size of the disk or memory */
    uint64_t next;     /* where the last extent ended there */
    uint64_t position; /* and in the file */
};

/* Extents are whole pages, ascend, and lie one after another in the file. */
static bool accept_extents(struct index_check *index, const void *data, size_t size)
{
    const struct saved_extent *extents = data;

    for (const struct saved_extent *each = extents; each < extents + size / sizeof(*each); each++) {
        if (each->start % SAVE_PAGE || each->size % SAVE_PAGE || each->size == 0 ||
            each->start < index->next || each->start > index->limit ||
            each->size > index->limit - each->start || each->position != index->position)
            return false;
        index->next = each->start + each->size;
        index->position += each->size;
    }
    return size % sizeof(*extents) == 0;
}

/* Checks one section's checksum. Also checks it as an `index`, and copies it to `content`, where
 * those are not NULL. */
static int read_section(int file, const struct snapshot_header *header,
                        enum snapshot_section section, struct index_check *index,
                        struct buffer *content, struct error *err)
{
    const uint64_t offset = snapshot_section_offset(header, section);
    const uint64_t total = header->sections[section].size;
    SCOPED_FREE void *chunk = memory_new(MIN(CHUNK_SIZE, total) + 1, 1);
    uLong checksum = 0;

    for (uint64_t done = 0; done < total; done += CHUNK_SIZE) {
        const size_t size = MIN(CHUNK_SIZE, total - done);

        if (fd_read_at(file, chunk, size, offset + done) < 0)
            return fail_read(section_names[section], err);
        if (index && !accept_extents(index, chunk, size))
            return fail_damaged(err, section_names[section]);
        if (content)
            buffer_append(content, chunk, size);
        checksum = crc32_z(checksum, chunk, size);
    }
    if (checksum != header->sections[section].checksum)
        return fail_damaged(err, section_names[section]);
    return 0;
}

/* `pages` is SECTION_DISK or SECTION_MEMORY, which its index follows. */
static int check_pages(int file, const struct snapshot_header *header, enum snapshot_section pages,
                       bool is_stamped, struct error *err)
{
    struct index_check index = {.limit = pages == SECTION_DISK ? header->disk : header->memory,
                                .position = snapshot_section_offset(header, pages)};

    if (pages == SECTION_MEMORY && header->sections[pages].size)
        index.position = roundup(index.position, SNAPSHOT_ALIGNMENT);
    if (read_section(file, header, pages + 1, &index, NULL, err) < 0)
        return -1;
    if (index.position != snapshot_section_offset(header, pages + 1))
        return fail_damaged(err, section_names[pages + 1]);
    return is_stamped ? 0 : read_section(file, header, pages, NULL, NULL, err);
}

static int check_base(int base, const struct snapshot_header *header, struct error *err)
{
    const char *const part = "the template that it rests on";
    struct base_seal seal;

    if (base < 0)
        return fail(err, ERROR_BAD_SNAPSHOT, "the snapshot is damaged: %s is missing", part);
    if (base_check(base, &seal) < 0)
        return fail_read(part, err);
    if (seal.checksum != header->base_checksum || seal.disk != header->disk ||
        seal.memory != header->memory)
        return fail_damaged(err, part);
    return 0;
}

/* All but the disk. */
static int check_rest(const struct vm_snapshot *snapshot, bool is_stamped, struct error *err)
{
    const int file = snapshot->file;
    struct snapshot_header header;
    struct stat info;

    if (snapshot_read_header(file, false, &header, err) < 0 ||
        read_section(file, &header, SECTION_SESSION, NULL, NULL, err) < 0 ||
        check_pages(file, &header, SECTION_MEMORY, is_stamped, err) < 0 ||
        read_section(file, &header, SECTION_MACHINE, NULL, NULL, err) < 0)
        return -1;
    if (fstat(file, &info) < 0)
        return fail_errno(err, "cannot read the snapshot");
    if ((uint64_t)info.st_size != snapshot_section_offset(&header, SECTION_COUNT))
        return fail_damaged(err, "its length");
    if (!is_stamped)
        check_stamp_set(file, header.checksum);
    if (has_memory(&header) && header.architecture != arch_elf_machine)
        return fail(err, ERROR_INCOMPATIBLE_SNAPSHOT,
                    "the snapshot was saved on a host of another architecture");
    return header.has_base ? check_base(snapshot->base, &header, err) : 0;
}

int snapshot_check_disk_index(int file, const struct snapshot_header *header, struct error *err)
{
    return check_pages(file, header, SECTION_DISK, true, err);
}

static int suggest(const char *remedy, struct error *err)
{
    const struct error cause = *err;

    if (cause.code == ERROR_BAD_SNAPSHOT)
        error_set(err, cause.code, "%s. %s", cause.message, remedy);
    return -1;
}

int snapshot_check(const struct vm_snapshot *snapshot, struct error *err)
{
    struct snapshot_header header;

    if (snapshot_read_header(snapshot->file, true, &header, err) < 0)
        return -1;
    const bool is_stamped = check_stamp_holds(snapshot->file, header.checksum);
    if (snapshot_check_disk_index(snapshot->file, &header, err) < 0)
        return -1;
    if (!is_stamped && read_section(snapshot->file, &header, SECTION_DISK, NULL, NULL, err) < 0)
        return suggest("To copy the disk as it is, use 'mayfly snapshot salvage'", err);
    if (snapshot->disk_only || check_rest(snapshot, is_stamped, err) == 0)
        return 0;
    return suggest(SNAPSHOT_REMEDY, err);
}

int snapshot_read_session(int file, struct buffer *session, struct error *err)
{
    struct snapshot_header header;

    if (snapshot_read_header(file, true, &header, err) < 0)
        return -1;
    return read_section(file, &header, SECTION_SESSION, NULL, session, err);
}

static struct saved_range range_of(const struct snapshot_header *header,
                                   enum snapshot_section section)
{
    return (struct saved_range){snapshot_section_offset(header, section),
                                header->sections[section].size};
}

int snapshot_hand_over(const struct vm_snapshot *snapshot, struct monitor_launch *launch,
                       struct error *err)
{
    struct monitor_config *config = &launch->config;
    struct snapshot_header header;

    if (snapshot_read_header(snapshot->file, true, &header, err) < 0)
        return -1;
    launch->fds[MONITOR_FD_SNAPSHOT] = snapshot->file;
    config->has_snapshot = true;
    config->disk_index = range_of(&header, SECTION_DISK_INDEX);
    if (snapshot->disk_only)
        return 0;
    launch->fds[MONITOR_FD_TEMPLATE] = header.has_base ? snapshot->base : -1;
    config->lacks_template = !header.has_base;
    config->memory_index = range_of(&header, SECTION_MEMORY_INDEX);
    config->state = range_of(&header, SECTION_MACHINE);
    return 0;
}
