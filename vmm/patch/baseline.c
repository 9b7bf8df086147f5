/* Records one copy in a baseline, and reads the copies back. */
#include "vmm/patch/baseline.h"

#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/base/room.h"
#include "vmm/copy/real_path.h"
#include "vmm/engine/scratch.h"
#include "vmm/patch/repository.h"
#include "vmm/patch/surroundings.h"

/* About what json-c takes for an object. */
#define NOTE_VALUE_COST 800
/* Each is tried on each new path. */
#define EXCLUDE_GLOBS_MAX 4096
#define SAME_SURROUNDINGS_MAX 16

/* An index is a series of these, each followed by its path, and by a link's target or a
 * note. The first has the guest's path of the copy, and the others have paths within it. */
struct index_record {
    uint64_t offset; /* from the start of the copy's content */
    uint64_t size;
    struct blob_id id;
    uint32_t path_size;
    uint32_t extra_size;
    uint8_t kind;
    uint8_t executable;
    uint8_t stored;
    uint8_t ignored;
};

static json_object *note_of(struct file_entry *entry)
{
    if (!entry->note)
        entry->note = json_new_object();
    return entry->note;
}

/* Notes the repository that a folder is in: for the root any, and for another folder its own. */
static bool note_repository(struct file_set *set, struct file_entry *folder, const char *host_root,
                            struct ignore_rules *rules, bool *listed)
{
    SCOPED_REPOSITORY struct repository repository = REPOSITORY_NONE;
    char path[PATH_MAX];

    if ((*folder->path && !file_set_child(set, folder->path, ".git")) ||
        !pathname_fold(host_root, folder->path, path))
        return false;
    repository_find(&repository, path);
    if (!repository.facts || (*folder->path && *json_get_text(repository.facts, "prefix")))
        return false;
    repository_find_listed(&repository, set, folder->path, listed);
    repository_restart_rules(repository.facts, folder->path, rules);
    json_set(note_of(folder), "repository", TAKE(repository.facts));
    return true;
}

/* Rules that overwhelm the matcher ignore nothing here. Only a patch fails for them. */
static int mark_ignored(struct file_set *set, const char *host_root, struct error *err)
{
    SCOPED_IGNORE_RULES struct ignore_rules rules = {0};
    SCOPED_FREE bool *listed = memory_new(set->count, sizeof(*listed));

    for (size_t i = 0; i < set->count; i++) {
        struct file_entry *entry = &set->entries[i];
        const bool is_folder = entry->kind == ENTRY_FOLDER;
        const bool matches =
            (is_folder || !listed[i]) && ignore_check(&rules, entry->path, is_folder);

        entry->ignored = matches && !listed[i];
        if (is_folder && !entry->ignored &&
            (note_repository(set, entry, host_root, &rules, listed) || !matches) &&
            file_set_add_rules(set, entry->path, &rules, err) < 0)
            return -1;
    }
    return 0;
}

static void add_record(struct buffer *index, const struct file_entry *entry, const char *path,
                       uint64_t content_start)
{
    const char *extra = entry->target ? entry->target
                        : entry->note ? json_format(entry->note, false, NULL)
                                      : "";
    const struct index_record record = {entry->stored ? entry->offset - content_start : 0,
                                        entry->size,
                                        entry->id,
                                        (uint32_t)strlen(path),
                                        (uint32_t)strlen(extra),
                                        (uint8_t)entry->kind,
                                        entry->executable,
                                        entry->stored,
                                        entry->ignored};

    buffer_append(index, &record, sizeof(record));
    buffer_append(index, path, record.path_size);
    buffer_append(index, extra, record.extra_size);
}

static int finish_copy(struct baseline *baseline, const struct file_collector *collector,
                       const char *guest, const char *host, struct error *err)
{
    const uint64_t content_start = baseline->size + sizeof(struct copy_header);
    const struct file_set *set = collector->set;
    SCOPED_BUFFER struct buffer index = {0};
    SCOPED_BUFFER struct buffer source = {0};

    for (size_t i = 0; i < set->count; i++)
        add_record(&index, &set->entries[i], i ? set->entries[i].path : guest + 1, content_start);
    if (index.size > BASELINE_INDEX_MAX)
        return fail(err, ERROR_TOO_LARGE, "its paths and Git's rules for them are over 256M");
    struct copy_header header = {BASELINE_MAGIC, collector->end - content_start,
                                 .index_size = index.size};
    buffer_printf(&source, "%s%c%s", guest, '\0', host);
    memcpy(header.source, sha256_of(source.data, source.size).bytes, SHA256_SIZE);
    memcpy(header.checksum, sha256_of(index.data, index.size).bytes, SHA256_SIZE);
    if (room_write_at(baseline->fd, index.data, index.size, collector->end, collector->end) < 0 ||
        fd_write_at(baseline->fd, &header, sizeof(header), baseline->size) < 0)
        return fail_state_write(err, "cannot keep a record of what was copied in");
    baseline->size = collector->end + index.size;
    return 0;
}

static bool is_in_sha256_repository(const struct copy_path *input, const char *host)
{
    SCOPED_REPOSITORY struct repository repository = REPOSITORY_NONE;

    if (*host == '/' && input->fd >= 0)
        repository_find(&repository, host);
    return json_get_flag(repository.facts, "sha256");
}

/* If each file of a folder noted all the others, the baseline would grow as their square. Several
 * do, since a note goes when a later copy replaces its file. */
static bool needs_surroundings(struct baseline *baseline, const char *host, const char *guest)
{
    SCOPED_BUFFER struct buffer folders = {0};

    if (strcmp(pathname_last(host), pathname_last(guest)) != 0)
        return false;
    buffer_printf(&folders, "%.*s%c%s", (int)(pathname_last(host) - host), host, '\0', guest);
    const struct sha256_digest route =
        sha256_of(folders.data, folders.size - strlen(pathname_last(guest)));
    if (strcmp(route.hex, baseline->route.hex) != 0)
        baseline->route_count = 0;
    baseline->route = route;
    return ++baseline->route_count <= SAME_SURROUNDINGS_MAX;
}

int baseline_put(struct baseline *baseline, uint64_t size_max, struct copier *copier,
                 const struct copy_path *input, const char *path, struct manifest *manifest,
                 struct error *err)
{
    char guest[PATH_MAX];
    char host[PATH_MAX];

    if (!pathname_fold("/", path, guest) || !copy_path_real(input, host))
        return fail_errno(err, "cannot tell where it is");
    if (baseline->fd < 0 && (baseline->fd = scratch_create(0, err)) < 0)
        return -1;
    SCOPED_FILE_SET struct file_set set = {.fd = baseline->fd};
    struct file_collector collector = {.set = &set,
                                       .end = baseline->size + sizeof(struct copy_header),
                                       .with_sha256 = is_in_sha256_repository(input, host),
                                       .end_max = size_max,
                                       .root = input->fd};

    copier->observer = file_collector_sink(&collector);
    const int status = files_put(copier, input, path, manifest, err);
    copier->observer = NULL;
    buffer_free(&collector.small);
    if (status < 0 || mark_ignored(&set, host, err) < 0)
        return -1;
    if (set.entries[0].kind == ENTRY_FOLDER && text_list_length(copier->filter.exclude) > 0)
        json_set(note_of(&set.entries[0]), "exclude", json_new_text_array(copier->filter.exclude));
    if (input->fd >= 0 && needs_surroundings(baseline, host, guest))
        surroundings_note(note_of(&set.entries[0]), host, guest);
    return finish_copy(baseline, &collector, guest, host, err);
}

static bool is_sound(const struct index_record *record, const char *path, uint64_t content_size)
{
    const char *extra = path + record->path_size;

    if (record->kind < ENTRY_FILE || record->kind > ENTRY_GIT || record->kind == ENTRY_HARD_LINK ||
        !tree_path_is_plain(path, record->path_size) || memchr(extra, '\0', record->extra_size))
        return false;
    if (record->kind == ENTRY_SYMLINK)
        return !record->stored && record->extra_size > 0 && record->extra_size < PATH_MAX &&
               record->size == record->extra_size;
    return !record->stored || (record->size <= MIN(TEXT_SIZE_MAX, content_size) &&
                               record->offset <= content_size - record->size);
}

/* `root` is NULL for a copy's first record. */
static int add_entry(struct file_set *set, const struct stored_copy *copy, const char *root,
                     const struct index_record *record, const char *path, struct error *err)
{
    const char *extra = path + record->path_size;

    if (!is_sound(record, path, copy->header.content_size) || (root && record->path_size == 0))
        return fail_damaged_baseline(err);
    struct file_entry *entry = file_set_add(
        set, &(struct file_entry){.path = text_format("%s%s%.*s", root ? root : "",
                                                      root && *root ? "/" : "",
                                                      (int)record->path_size, path),
                                  .kind = record->kind,
                                  .executable = record->executable,
                                  .stored = record->stored,
                                  .ignored = record->ignored,
                                  .offset = copy->start + sizeof(copy->header) + record->offset,
                                  .size = record->size,
                                  .id = record->id});
    if (entry->kind == ENTRY_SYMLINK)
        entry->target = text_copy_n(extra, record->extra_size);
    if (entry->kind != ENTRY_SYMLINK && record->extra_size > 0 &&
        !(entry->note = json_parse_object(extra, record->extra_size, err)))
        return fail_damaged_baseline(err);
    return 0;
}

/* No less than what a record's text takes up, if it is a note and is parsed. */
static uint64_t parsed_size(const char *text, size_t size)
{
    uint64_t values = 0;

    for (size_t i = 0; i < size; i++)
        values += text[i] == '{' || text[i] == '[' || text[i] == ',';
    return size + values * NOTE_VALUE_COST;
}

/* `room` is what the set may still take up in memory, roughly. */
static int load_copy(struct file_set *set, const struct stored_copy *copy, uint64_t *room,
                     struct error *err)
{
    const size_t size = copy->header.index_size;
    SCOPED_FREE char *index = memory_new(size, 1);
    struct index_record record;
    const char *root = NULL;

    if (fd_read_at(set->fd, index, size,
                   copy->start + sizeof(copy->header) + copy->header.content_size) < 0)
        return fail_errno(err, "cannot read what was copied in");
    if (memcmp(sha256_of(index, size).bytes, copy->header.checksum, SHA256_SIZE) != 0)
        return fail_damaged_baseline(err);
    for (size_t at = 0; at < size; at += (size_t)record.path_size + record.extra_size) {
        if (size - at < sizeof(record))
            return fail_damaged_baseline(err);
        memcpy(&record, index + at, sizeof(record));
        at += sizeof(record);
        const uint64_t texts = (uint64_t)record.path_size + record.extra_size;
        if (texts > size - at)
            return fail_damaged_baseline(err);
        const uint64_t cost = sizeof(struct file_entry) + record.path_size +
                              (root ? strlen(root) : 0) +
                              parsed_size(index + at + record.path_size, record.extra_size);
        if (cost > *room)
            return fail(err, ERROR_TOO_LARGE, "the paths that were copied in are over 256M");
        *room -= cost;
        if (add_entry(set, copy, root, &record, index + at, err) < 0)
            return -1;
        root = root ? root : set->entries[set->count - 1].path;
    }
    return 0;
}

/* A later copy lies later in the file, so `offset` puts the entries of one path in order. */
static int by_path_and_age(const void *first, const void *second)
{
    const struct file_entry *left = first;
    const struct file_entry *right = second;
    const int order = tree_compare_paths(left->path, right->path);

    return order ? order : (left->offset > right->offset) - (left->offset < right->offset);
}

/* Copies merge as they do in the guest: a folder stays, and anything else is replaced. What was
 * copied to below a link is elsewhere in the guest, and is dropped. */
static void merge(struct file_set *set)
{
    const size_t count = set->count;

    if (count == 0)
        return;
    qsort(set->entries, count, sizeof(*set->entries), by_path_and_age);
    set->count = 1;
    for (struct file_entry *entry = set->entries + 1; entry < set->entries + count; entry++) {
        struct file_entry *last = &set->entries[set->count - 1];
        const char *below = tree_path_below(entry->path, last->path);

        if (!below || (*below && last->kind == ENTRY_FOLDER)) {
            set->entries[set->count++] = *entry;
        } else if (*below || (last->kind == ENTRY_FOLDER && entry->kind == ENTRY_FOLDER)) {
            file_entry_free(entry);
        } else {
            file_entry_free(last);
            *last = *entry;
        }
    }
}

static int check_exclusions(const struct file_set *set, struct error *err)
{
    size_t count = 0;

    for (size_t i = 0; i < set->count; i++) {
        json_object *globs = json_get(set->entries[i].note, "exclude", json_type_array);

        /* An empty list, or a long glob, is work too. */
        if (globs)
            count +=
                MAX(json_length(globs), 1 + strlen(json_format(globs, false, NULL)) / NAME_MAX);
    }
    if (count > EXCLUDE_GLOBS_MAX)
        return fail(err, ERROR_TOO_LARGE, "the copies in had over %d --exclude globs",
                    EXCLUDE_GLOBS_MAX);
    return 0;
}

int baseline_load(const struct baseline *baseline, struct file_set *set, struct error *err)
{
    SCOPED_BUFFER struct buffer copies = {0};
    uint64_t room = BASELINE_INDEX_MAX;

    *set = (struct file_set){.fd = baseline->fd};
    if (baseline_list(baseline, &copies, err) < 0)
        return -1;
    for (size_t at = 0; at < copies.size; at += sizeof(struct stored_copy)) {
        if (load_copy(set, (const struct stored_copy *)(copies.data + at), &room, err) < 0)
            return -1;
    }
    merge(set);
    return check_exclusions(set, err);
}
