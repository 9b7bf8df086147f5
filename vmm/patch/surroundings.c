#include "vmm/patch/surroundings.h"

#include <dirent.h>
#include <errno.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/patch/repository.h"

/* A folder with more counts as holding every name. */
#define NAMES_MAX 50000
/* In hex digits. Hashes are short, and an export of the sandbox does not spell out the names. */
#define HASH_SIZE 12
/* Two marks, hashed like names in a folder: it was looked at; its names are not known. */
#define MARK_KNOWN "."
#define MARK_FULL ".."

struct path_hash {
    char text[HASH_SIZE];
};

static struct path_hash hash_of(const char *folder, const char *name)
{
    SCOPED_FREE char *path = text_format("%s/%s", folder, name);
    struct path_hash hash;

    memcpy(hash.text, sha256_of(path, strlen(path)).hex, HASH_SIZE);
    return hash;
}

static void add_hash(struct buffer *hashes, const char *folder, const char *name)
{
    buffer_append(hashes, hash_of(folder, name).text, HASH_SIZE);
}

/* Drops the last name of a path, so that the root becomes "". */
static void go_up(char *path)
{
    char *slash = strrchr(path, '/');

    *(slash ? slash : path) = '\0';
}

/* Returns false if the folder cannot be read, or has too many. */
static bool add_names(struct buffer *hashes, const char *host, const char *guest)
{
    DIR *folder = opendir(host);
    size_t count = 0;

    if (!folder)
        return false;
    /* cppcheck-suppress readdirCalled ; the stream is not shared */
    for (const struct dirent *each; count <= NAMES_MAX && (errno = 0, each = readdir(folder));) {
        if (strcmp(each->d_name, ".") != 0 && strcmp(each->d_name, "..") != 0) {
            add_hash(hashes, guest, each->d_name);
            count++;
        }
    }
    const bool is_whole = count <= NAMES_MAX && errno == 0;
    closedir(folder);
    return is_whole;
}

static json_object *note_folder(struct buffer *hashes, const char *host, const char *guest)
{
    SCOPED_REPOSITORY struct repository repository = REPOSITORY_NONE;

    add_hash(hashes, guest, MARK_KNOWN);
    const size_t start = hashes->size;
    if (!add_names(hashes, host, guest)) {
        hashes->size = start;
        add_hash(hashes, guest, MARK_FULL);
    }
    repository_find(&repository, host);
    if (!repository.facts)
        return json_new_object();
    repository_note_own_rules(&repository, host);
    return TAKE(repository.facts);
}

void surroundings_note(json_object *note, const char *host, const char *guest)
{
    SCOPED_FREE char *outside = text_copy(host);
    SCOPED_FREE char *inside = text_copy(guest);
    SCOPED_JSON json_object *parents = json_new_array();
    SCOPED_BUFFER struct buffer hashes = {0};

    while (*outside == '/' && *pathname_last(inside) &&
           !strcmp(pathname_last(outside), pathname_last(inside))) {
        go_up(outside);
        go_up(inside);
        json_append(parents, note_folder(&hashes, *outside ? outside : "/", inside));
    }
    json_set_text(note, "beside", hashes.data);
    json_set(note, "parents", TAKE(parents));
}

void surroundings_free(struct surroundings *surroundings)
{
    buffer_free(&surroundings->hashes);
    json_release(&surroundings->folders);
}

static int compare_hashes(const void *first, const void *second)
{
    return memcmp(first, second, HASH_SIZE);
}

static int by_age(const void *first, const void *second)
{
    const struct file_entry *left = first;
    const struct file_entry *right = second;

    return (left->offset > right->offset) - (left->offset < right->offset);
}

/* Returns false if an earlier copy gave the root another place in a repository. */
static bool add_copy(struct surroundings *surroundings, const struct file_entry *top)
{
    json_object *parents = json_get(top->note, "parents", json_type_array);
    const char *hashes = json_get_text(top->note, "beside");
    json_object *old = surroundings->repository;
    SCOPED_FREE char *folder = text_copy(top->path);

    if (hashes)
        buffer_append(&surroundings->hashes, hashes, strlen(hashes) / HASH_SIZE * HASH_SIZE);
    for (size_t i = 0; i < json_length(parents) && *folder; i++) {
        json_object *facts = json_object_array_get_idx(parents, i);
        const char *prefix = json_get_text(facts, "prefix");

        go_up(folder);
        if (!prefix)
            continue;
        json_set(surroundings->folders, folder, json_object_get(facts));
        if (*folder)
            continue;
        surroundings->repository = facts;
        return !old || (!strcmp(prefix, json_get_text(old, "prefix")) &&
                        json_get_flag(facts, "sha256") == json_get_flag(old, "sha256"));
    }
    return true;
}

void surroundings_open(struct surroundings *surroundings, const struct file_set *copies,
                       const char *root)
{
    const struct file_entry *whole = file_set_find(copies, "");
    SCOPED_FREE struct file_entry *tops = memory_new(whole ? 1 : copies->count, sizeof(*tops));
    bool agree = true;
    size_t count = 0;

    *surroundings = (struct surroundings){root, .folders = json_new_object(), .copies = copies};
    if (whole) {
        surroundings->repository = json_get(whole->note, "repository", json_type_object);
        return;
    }
    for (size_t i = 0; i < copies->count; i++) {
        if (count == 0 || !tree_path_below(copies->entries[i].path, tops[count - 1].path))
            tops[count++] = copies->entries[i];
    }
    qsort(tops, count, sizeof(*tops), by_age);
    for (size_t i = 0; i < count; i++)
        agree &= add_copy(surroundings, &tops[i]);
    if (!agree)
        surroundings->repository = NULL;
    if (surroundings->hashes.size > 0)
        qsort(surroundings->hashes.data, surroundings->hashes.size / HASH_SIZE, HASH_SIZE,
              compare_hashes);
}

static bool has(const struct surroundings *surroundings, const char *folder, const char *name)
{
    return bsearch(hash_of(folder, name).text, surroundings->hashes.data,
                   surroundings->hashes.size / HASH_SIZE, HASH_SIZE, compare_hashes) != NULL;
}

bool surroundings_occupy(const struct surroundings *surroundings, const char *path, bool is_folder)
{
    const char *root = surroundings->root;

    if (surroundings->hashes.size == 0 || !*path)
        return false;
    SCOPED_FREE char *place = text_format("%s/%s", root[1] ? root : "", path);
    if (is_folder && has(surroundings, place, MARK_KNOWN))
        return false;
    go_up(place);
    return has(surroundings, place, pathname_last(path)) || has(surroundings, place, MARK_FULL);
}

bool surroundings_restart_rules(const struct surroundings *surroundings, const char *folder,
                                struct ignore_rules *rules)
{
    const struct file_entry *copied = file_set_find(surroundings->copies, folder);
    json_object *facts = copied ? json_get(copied->note, "repository", json_type_object)
                                : json_get(surroundings->folders, folder, json_type_object);
    const char *own = json_get_text(facts, "own_rules");

    if (!facts)
        return false;
    repository_restart_rules(facts, folder, rules);
    /* One that was copied in may have changed, and is the caller's to add. */
    if (own && !file_set_child(surroundings->copies, folder, IGNORE_FILE))
        ignore_add(rules, folder, "", own, strlen(own));
    return true;
}
