/* Lists, finds and counts the sandboxes in the state folder. store.h declares it. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/lock.h"
#include "vmm/base/paths.h"
#include "vmm/sandbox/pinned_image.h"
#include "vmm/sandbox/store.h"

/* So that a name such as "db", whose sandbox has expired, does not pick a tenant's by its id. */
#define TENANT_PREFIX_MIN 6U

int store_lock_key(const char *key_id, struct error *err)
{
    SCOPED_FD int state = paths_open_state(".", err);
    const char *owner = key_id ? key_id : "";
    uint32_t byte;

    if (state < 0)
        return -1;
    SCOPED_FD int file = openat(state, STORE_FOLDER ".lock", O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    memcpy(&byte, sha256_of(owner, strlen(owner)).bytes, sizeof(byte));
    if (file < 0 || lock_take(file, byte) < 0)
        return fail_errno(err, "cannot lock the list of sandboxes");
    return fd_take(&file);
}

/* Removes a folder with no readable spec: its creator or remover was killed part-way, or a power
 * cut emptied the file. A folder with a saved VM goes only if it is hidden. Creators hold a shared
 * lock on `all` until they have the folder's own, so none is at work while we hold both. */
static void clear_debris(int all, int folder, const char *id)
{
    struct error why;

    if (folder < 0 || flock(all, LOCK_EX | LOCK_NB) < 0)
        return;
    SCOPED_FD int lock = openat(folder, STORE_LOCK, O_RDWR | O_CLOEXEC);
    if (lock < 0 ? errno == ENOENT : !lock_is_held(lock, LOCK_OF_FOLDER)) {
        SCOPED_JSON json_object *spec = store_read(folder, STORE_SPEC, &why);

        if (!spec && (why.code == ERROR_NOT_FOUND || why.code == ERROR_BAD_SNAPSHOT) &&
            (faccessat(folder, STORE_HIDDEN, F_OK, 0) == 0 || !store_has(folder, STORE_SNAPSHOT)))
            store_delete_folder(folder, id);
    }
    flock(all, LOCK_UN);
}

int store_each_except(bool (*skips)(const char *id), store_visitor *visit, void *context,
                      json_object *problems, struct error *err)
{
    SCOPED_FD int all = paths_open_state(STORE_FOLDER, err);
    DIR *listing = all < 0 ? NULL : opendir(fd_path(all).text);

    if (!listing)
        return all < 0 ? -1 : fail_errno(err, "cannot list the sandboxes");
    /* cppcheck-suppress readdirCalled ; the stream is not shared */
    for (const struct dirent *found; (found = readdir(listing));) {
        SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;
        struct error problem;

        if (skips && skips(found->d_name))
            continue;
        if (store_open(&entry, found->d_name, &problem) == 0) {
            visit(context, &entry);
            continue;
        }
        if (problem.code != ERROR_NOT_FOUND)
            error_prefix(&problem, "cannot read the sandbox %s", found->d_name);
        if (problems && (entry.crashed || problem.code != ERROR_NOT_FOUND))
            json_append_text(problems, problem.message);
        clear_debris(all, entry.folder, found->d_name);
    }
    closedir(listing);
    return 0;
}

int store_each(store_visitor *visit, void *context, json_object *problems, struct error *err)
{
    return store_each_except(NULL, visit, context, problems, err);
}

static bool is_same(const char *a, const char *b)
{
    return a && b ? !strcmp(a, b) : a == b;
}

struct search {
    const char *word;
    bool of_snapshot;
    /* What the word matches: a name, which counts for more, and the start of an id. */
    struct matches {
        size_t count;
        char id[SANDBOX_ID_SIZE];
    } by[2];
};

static void offer(void *context, const struct sandbox_entry *entry)
{
    struct search *search = context;
    const bool is_named =
        is_same(entry->name, search->word) && !(search->of_snapshot && entry->key_id);
    struct matches *matches = &search->by[!is_named];
    const size_t length = strlen(search->word);

    if ((entry->state == SANDBOX_SNAPSHOT) != search->of_snapshot ||
        (!is_named && (length < (entry->key_id ? TENANT_PREFIX_MIN : 1) ||
                       strncmp(entry->id, search->word, length) != 0)))
        return;
    matches->count++;
    snprintf(matches->id, sizeof(matches->id), "%s", entry->id);
}

static int find(struct sandbox_entry *entry, const char *word, bool of_snapshot, struct error *err)
{
    SCOPED_JSON json_object *problems = json_new_array();
    struct search search = {word, .of_snapshot = of_snapshot};

    if (store_open(entry, word, err) == 0 ? (entry->state == SANDBOX_SNAPSHOT) == of_snapshot
                                          : entry->crashed)
        return entry->crashed ? -1 : 0;
    store_close(entry);
    if (store_each(offer, &search, problems, err) < 0)
        return -1;
    const struct matches *best = &search.by[search.by[0].count == 0];
    if (best->count > 1)
        return fail(err, ERROR_BAD_USAGE, "'%.80s' fits %zu %s: give more of the id", word,
                    best->count, of_snapshot ? "snapshots" : "sandboxes");
    if (best->count == 1)
        return store_open(entry, best->id, err);
    /* This search has cleared any crash, so no later command could report it. */
    const char *problem = json_text(json_object_array_get_idx(problems, 0));
    const char *remedy =
        of_snapshot ? "'mayfly snapshot list' lists them" : "'mayfly ps' lists them";
    return fail(err, ERROR_NOT_FOUND, "there is no %s '%.80s': %s",
                of_snapshot ? "snapshot" : "sandbox", word, problem ? problem : remedy);
}

int store_find(struct sandbox_entry *entry, const char *word, struct error *err)
{
    return find(entry, word, false, err);
}

int store_find_snapshot(struct sandbox_entry *entry, const char *word, struct error *err)
{
    return find(entry, word, true, err);
}

struct tally {
    const char *key_id;
    const char *name;
    bool of_snapshot;
    const char *ignored; /* a snapshot's id, or NULL */
    bool name_taken;
    struct store_usage usage;
};

static uint64_t size_of(int folder, const char *name)
{
    struct stat info;

    return fstatat(folder, name, &info, 0) == 0 ? (uint64_t)info.st_blocks * S_BLKSIZE : 0;
}

uint64_t store_saved_size(int folder, json_object *spec, const char *snapshot)
{
    return size_of(folder, snapshot) + size_of(folder, STORE_BASELINE) +
           pinned_image_size(folder, spec);
}

void store_add_usage(const struct sandbox_entry *entry, struct store_usage *usage)
{
    if (json_get_flag(entry->spec, "for_fork")) {
        usage->for_forks++;
    } else if (entry->state == SANDBOX_STARTING || entry->state == SANDBOX_RUNNING ||
               entry->is_idle) {
        usage->sessions++;
    } else {
        usage->sessions += entry->is_frozen;
        usage->saved++;
        usage->saved_size += store_saved_size(entry->folder, entry->spec, STORE_SNAPSHOT);
    }
}

static void count(void *context, const struct sandbox_entry *entry)
{
    struct tally *tally = context;

    if (!entry->is_session || !is_same(entry->key_id, tally->key_id))
        return;
    if (entry->state == SANDBOX_SNAPSHOT && is_same(entry->id, tally->ignored))
        return;
    store_add_usage(entry, &tally->usage);
    if (tally->name && (entry->state == SANDBOX_SNAPSHOT) == tally->of_snapshot &&
        !json_get_flag(entry->spec, "for_fork"))
        tally->name_taken |= is_same(entry->name, tally->name) || is_same(entry->id, tally->name);
}

int store_measure(const char *key_id, struct store_usage *usage, struct error *err)
{
    struct tally tally = {.key_id = key_id};
    const int status = store_each(count, &tally, NULL, err);

    *usage = tally.usage;
    return status;
}

static int check_name(struct tally *tally, struct error *err)
{
    if (store_each(count, tally, NULL, err) < 0)
        return -1;
    if (tally->name_taken)
        return fail(err, ERROR_CONFLICT, "there is a %s named '%s' already",
                    tally->of_snapshot ? "snapshot" : "sandbox", tally->name);
    return 0;
}

int store_check_name(const char *key_id, const char *name, bool of_snapshot, struct error *err)
{
    return name ? check_name(&(struct tally){key_id, name, .of_snapshot = of_snapshot}, err) : 0;
}

int store_check_snapshot(const char *key_id, const char *name, const char *replaced,
                         struct store_usage *usage, struct error *err)
{
    struct tally tally = {key_id, name, .of_snapshot = true, .ignored = replaced};
    const int status = check_name(&tally, err);

    *usage = tally.usage;
    return status;
}
