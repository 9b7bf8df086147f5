/* The folder of databases, and the servers that share it. run_store.h declares it. */
#include <dirent.h>
#include <fcntl.h>
#include <search.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/lock.h"
#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/base/paths.h"
#include "vmm/base/random.h"
#include "vmm/base/room.h"
#include "vmm/base/thread.h"
#include "vmm/server/api/native/run_store.h"

#define FOLDER "runs"
#define VERSION 1
#define SUFFIX ".db"
/* An open database takes three descriptors. Closing it also deletes SQLite's journal, with the
 * old requests and results that are still in there. */
#define IDLE_TIME (5 * SECOND)
#define SMALL_RESULT (64 * KIB)

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void *by_name;
static struct run_store *_Atomic first;

static int folder = -1;
static char folder_path[PATH_MAX];
static int64_t this_server; /* the byte of the folder on which it holds a lock */

int run_stores_open(struct error *err)
{
    char digits[15];

    random_hex(digits, sizeof(digits) - 1);
    this_server = strtoll(digits, NULL, 16);
    if ((folder = paths_open_state(FOLDER, err)) < 0)
        return -1;
    if (!pathname_resolve(fd_path(folder).text, folder_path) ||
        lock_try(folder, (uint64_t)this_server) < 0)
        return fail_errno(err, "cannot lock the state folder's runs");
    return 0;
}

int64_t run_stores_this_server(void)
{
    return this_server;
}

bool run_stores_server_lives(int64_t server)
{
    return server == this_server || lock_is_held(folder, (uint64_t)server);
}

int run_stores_check_room(size_t size, bool is_result, struct error *err)
{
    /* It is written twice: to the journal, and then to the database. */
    if ((!is_result || size > SMALL_RESULT) && room_check(folder, size, 2 * size) < 0)
        return fail_state_write(err, "cannot store the run");
    return 0;
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(((const struct run_store *)a)->name, ((const struct run_store *)b)->name);
}

static struct run_store *store_named(const char *name)
{
    struct run_store wanted = {.mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP, .next = NULL};
    HOLD(&mutex);

    snprintf(wanted.name, sizeof(wanted.name), "%s", name);
    struct run_store *const *found = tfind(&wanted, &by_name, compare_names);
    if (found)
        return *found;
    struct run_store *store = memcpy(memory_new(1, sizeof(*store)), &wanted, sizeof(wanted));
    snprintf(store->key_id, sizeof(store->key_id), "%.*s", (int)strcspn(name, "-"), name);
    store->due_at = NO_DEADLINE;
    store->next = first;
    memory_require(tsearch(store, &by_name, compare_names));
    first = store;
    return store;
}

/* A key's id would not do alone, since every key from MAYFLY_API_KEY has the same one. */
struct run_store *run_store_of(const struct tenant *tenant)
{
    SCOPED_FREE char *owner = text_format("%s\n%s", service.node ?: "", tenant->secret);
    SCOPED_FREE char *name =
        text_format("%s-%.24s" SUFFIX, tenant->id, sha256_of(owner, strlen(owner)).hex);

    return store_named(name);
}

void run_store_delete(const struct tenant *tenant)
{
    static const char *const suffixes[] = {"-wal", "-shm", "-journal", ""};
    struct error ignored;
    SCOPED_FD int runs = paths_open_state(FOLDER, &ignored);

    for (size_t i = 0; runs >= 0 && i < ARRAY_LEN(suffixes); i++) {
        SCOPED_FREE char *name = text_format("%s%s", run_store_of(tenant)->name, suffixes[i]);
        unlinkat(runs, name, 0);
    }
}

struct tenant *run_store_tenant(const struct run_store *store)
{
    SCOPED_TENANT struct tenant *tenant = tenants_find(store->key_id);

    return tenant && run_store_of(tenant) == store ? TAKE(tenant) : NULL;
}

struct run_store *run_stores_first(void)
{
    return first;
}

/* A write changes NAME.db-wal first, so that counts as a change to NAME.db. */
void run_stores_scan(void)
{
    static int64_t scanned_at;
    const int64_t since = scanned_at / SECOND - 2;
    DIR *listing = opendir(folder_path);
    struct stat info;

    if (!listing)
        return;
    scanned_at = calendar_now();
    /* cppcheck-suppress readdirCalled ; the stream is not shared */
    for (const struct dirent *entry; (entry = readdir(listing));) {
        const char *suffix = strstr(entry->d_name, SUFFIX);

        if (!suffix || fstatat(folder, entry->d_name, &info, 0) < 0 || info.st_mtime < since)
            continue;
        SCOPED_FREE char *name =
            text_copy_n(entry->d_name, (size_t)(suffix - entry->d_name) + strlen(SUFFIX));
        store_named(name)->due_at = 0;
    }
    closedir(listing);
}

sqlite3 *run_store_database(struct run_store *store, const char *schema, struct error *err)
{
    if (!store->database) {
        SCOPED_FREE char *path = text_format("%s/%s", folder_path, store->name);
        store->database = database_open(path, schema, VERSION, err);
    }
    store->used_at = clock_now();
    return store->database;
}

void run_store_rest(struct run_store *store)
{
    if (pthread_mutex_trylock(&store->mutex) != 0)
        return;
    if (store->database && clock_now() > store->used_at + IDLE_TIME)
        sqlite3_close(TAKE(store->database));
    pthread_mutex_unlock(&store->mutex);
}
