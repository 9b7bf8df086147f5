#include "vmm/copy/manifest.h"

#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/base/units.h"

#define BLOCK_SIZE (4 * KIB)
#define INODE_SIZE 256
/* A longer target does not fit in the inode. */
#define SHORT_TARGET_MAX 59

void manifest_free(struct manifest *manifest)
{
    for (size_t i = 0; i < manifest->count; i++)
        free(manifest->entries[i].path);
    free(manifest->entries);
    skip_list_free(&manifest->skipped);
    free(manifest->root);
    free(manifest->alias);
    *manifest = (struct manifest){0};
}

static int compare_to_entry(const void *path, const void *entry)
{
    return tree_compare_paths(path, ((const struct manifest_entry *)entry)->path);
}

struct manifest_entry *manifest_find(const struct manifest *manifest, const char *path)
{
    if (manifest->count == 0)
        return NULL;
    return bsearch(path, manifest->entries, manifest->count, sizeof(*manifest->entries),
                   compare_to_entry);
}

bool manifest_entries_match(const struct manifest_entry *left, const struct manifest_entry *right)
{
    return left->kind == right->kind && left->mode == right->mode &&
           !memcmp(left->sha256, right->sha256, sizeof(left->sha256));
}

int copy_budget_spend(struct copy_budget *budget, uint64_t bytes, struct error *err)
{
    if (bytes > budget->limit - budget->bytes) {
        struct units_text limit = units_format_size(budget->limit);
        return fail(err, ERROR_TOO_LARGE,
                    "the files are larger than the disk, %s: raise --disk, or a request's \"disk\"",
                    limit.text);
    }
    budget->bytes += bytes;
    return 0;
}

/* An upper bound on a path's size in a JSON result. Bytes may be escaped, and invalid UTF-8 is both
 * replaced and repeated in base64. */
static size_t listed_size(const char *path)
{
    size_t others = 0;

    for (const unsigned char *at = (const unsigned char *)path; *at; at++)
        others += *at < ' ' || *at > '~' || *at == '"' || *at == '\\';
    return others ? 3 * strlen(path) + 5 * others : strlen(path);
}

static int charge_entry(struct copy_budget *budget, const struct tree_entry *entry,
                        struct error *err)
{
    bool takes_block = entry->kind == ENTRY_FOLDER ||
                       (entry->kind == ENTRY_SYMLINK && strlen(entry->target) > SHORT_TARGET_MAX);

    /* A link's target is held in memory until the copy ends. */
    budget->names += listed_size(entry->path);
    budget->names += entry->kind == ENTRY_SYMLINK ? strlen(entry->target) : 0;
    if (++budget->entries > COPY_ENTRIES_MAX || budget->names > COPY_NAMES_MAX)
        return fail(
            err, ERROR_TOO_LARGE,
            "there are over %d files, or over 64M of paths: exclude some, or use an archive",
            COPY_ENTRIES_MAX);
    if (copy_budget_spend(budget, takes_block ? BLOCK_SIZE : INODE_SIZE, err) < 0)
        return -1;
    struct copy_budget forecast = *budget;
    return entry->kind == ENTRY_FILE ? copy_budget_spend(&forecast, entry->size, err) : 0;
}

static void append(struct manifest *manifest, const struct tree_entry *entry)
{
    if (manifest->count == manifest->capacity) {
        manifest->capacity = 2 * manifest->capacity + 1;
        manifest->entries =
            memory_resize(manifest->entries, manifest->capacity, sizeof(*manifest->entries));
    }
    manifest->entries[manifest->count++] = (struct manifest_entry){
        .path = text_copy(entry->path), .kind = entry->kind, .mode = entry->mode};
}

static int record_begin(struct tree_sink *sink, const struct tree_entry *entry, struct error *err)
{
    struct manifest_recorder *recorder = CONTAINER_OF(sink, struct manifest_recorder, sink);

    if (charge_entry(recorder->budget, entry, err) < 0 ||
        (recorder->observer && recorder->observer->begin(recorder->observer, entry, err) < 0))
        return -1;
    if (tree_entry_is_name_only(entry)) {
        skip_list_add(&recorder->manifest->skipped, entry->path,
                      entry->kind == ENTRY_GIT ? SKIP_GIT_DATA : SKIP_SPECIAL_FILE);
        return 0;
    }
    if (recorder->links && entry->kind == ENTRY_SYMLINK &&
        link_rule_check(recorder->links, entry->path, err) < 0)
        return -1;
    append(recorder->manifest, entry);
    sha256_begin(&recorder->hash);
    return recorder->next ? recorder->next->begin(recorder->next, entry, err) : 0;
}

static int record_data(struct tree_sink *sink, const void *data, uint64_t size, struct error *err)
{
    static char zeros[16 * KIB];
    struct manifest_recorder *recorder = CONTAINER_OF(sink, struct manifest_recorder, sink);

    /* Rounding each piece up also bounds how many pieces there can be. */
    if (copy_budget_spend(recorder->budget, roundup(size, BLOCK_SIZE), err) < 0 ||
        (recorder->observer && recorder->observer->data(recorder->observer, data, size, err) < 0))
        return -1;
    recorder->manifest->entries[recorder->manifest->count - 1].size += size;
    if (data)
        sha256_add(&recorder->hash, data, size);
    for (uint64_t done = 0; !data && done < size; done += sizeof(zeros))
        sha256_add(&recorder->hash, zeros, MIN(size - done, sizeof(zeros)));
    return recorder->next ? recorder->next->data(recorder->next, data, size, err) : 0;
}

/* A hard link may lead only to a file of this copy, never to one that was there before it. */
static int resolve_link(const struct manifest *manifest, struct manifest_entry *record,
                        struct tree_entry *entry, struct error *err)
{
    const struct manifest_entry *first = manifest_find(manifest, entry->target);

    if (!first || first->kind != ENTRY_FILE)
        return fail_protocol(err, "a hard link leads outside the copy");
    record->size = first->size;
    memcpy(record->sha256, first->sha256, sizeof(record->sha256));
    if (!first->kept)
        entry->target = ""; /* so that making the link fails */
    return 0;
}

static void note_if_not_file(struct manifest *manifest, const struct manifest_entry *record)
{
    const bool is_last = record == &manifest->entries[manifest->count - 1];

    if (record->kind == ENTRY_SYMLINK)
        skip_list_add(&manifest->skipped, record->path, SKIP_SYMBOLIC_LINK);
    else if (record->kind == ENTRY_FOLDER && is_last && *record->path)
        skip_list_add(&manifest->skipped, record->path, SKIP_EMPTY_FOLDER);
}

static int record_end(struct tree_sink *sink, const struct tree_entry *given, struct error *err)
{
    struct manifest_recorder *recorder = CONTAINER_OF(sink, struct manifest_recorder, sink);
    struct manifest_entry *record = manifest_find(recorder->manifest, given->path);
    struct tree_entry entry = *given;

    if (recorder->observer && recorder->observer->end(recorder->observer, given, err) < 0)
        return -1;
    if (tree_entry_is_name_only(given))
        return TREE_LEFT_OUT;
    if (!record)
        return fail(err, ERROR_INTERNAL, "a tree's entries came out of order");
    if (entry.kind == ENTRY_SYMLINK)
        sha256_add(&recorder->hash, entry.target, strlen(entry.target));
    if (entry.kind == ENTRY_FILE || entry.kind == ENTRY_SYMLINK) {
        struct sha256_digest digest = sha256_end(&recorder->hash);
        memcpy(record->sha256, digest.bytes, sizeof(record->sha256));
    }
    if (entry.kind == ENTRY_HARD_LINK && resolve_link(recorder->manifest, record, &entry, err) < 0)
        return -1;
    if (recorder->baseline && *entry.path) {
        const struct manifest_entry *before = manifest_find(recorder->baseline, entry.path);
        entry.unwanted = before && manifest_entries_match(before, record);
    }
    if (recorder->files_only && !entry.unwanted)
        note_if_not_file(recorder->manifest, record);
    int status = recorder->next ? recorder->next->end(recorder->next, &entry, err) : 0;
    record->kept = status == 0;
    return status;
}

struct tree_sink *manifest_sink(struct manifest_recorder *recorder)
{
    recorder->sink = (struct tree_sink){record_begin, record_data, record_end};
    return &recorder->sink;
}
