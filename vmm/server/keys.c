#include "vmm/server/keys.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/calendar.h"
#include "vmm/base/document.h"
#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/base/pathname.h"
#include "vmm/base/paths.h"
#include "vmm/base/random.h"
#include "vmm/base/reserve.h"
#include "vmm/base/spawner.h"
#include "vmm/base/units.h"

#define FILE_SIZE_MAX (16 * MIB)
/* New keys leave this much of it, so that every key can still be marked as revoked. */
#define ROOM_TO_REVOKE (1 * MIB)
#define HEX_DIGITS "0123456789abcdef"
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-@"
/* Some versions of E2B's clients refuse a key of any other form. */
#define SECRET_PREFIX "e2b_"
#define SECRET_DIGITS 40
#define ID_DIGITS 16

int keys_default_path(char path[PATH_MAX], struct error *err)
{
    char state[PATH_MAX];

    if (paths_state(state, err) < 0)
        return -1;
    if (snprintf(path, PATH_MAX, "%s/keys.json", state) >= PATH_MAX)
        return fail(err, ERROR_BAD_KEYS, "the state folder's path is too long");
    return 0;
}

static bool key_is_name(const char *name)
{
    return name && *name && strlen(name) < sizeof(((struct tenant *)NULL)->name) &&
           !name[strspn(name, NAME_CHARACTERS)];
}

static bool is_hex(const char *text, size_t length)
{
    return text && strlen(text) == length && !text[strspn(text, HEX_DIGITS)];
}

static bool read_time(json_object *value, int64_t *time)
{
    return json_text(value) && calendar_parse(json_text(value), time);
}

static bool read_quota(json_object *key, const char *name, int64_t most, uint64_t *quota)
{
    int64_t number = 0;
    bool valid = json_get_int(key, name, 1, most, &number);

    *quota = (uint64_t)number;
    return valid;
}

static bool is_list_of_names(json_object *value)
{
    SCOPED_FREE const char **names =
        json_object_is_type(value, json_type_array) ? json_text_list(value, 0) : NULL;

    for (size_t i = 0; names && names[i]; i++) {
        if (!key_is_name(names[i]) && strcmp(names[i], "*") != 0)
            return false;
    }
    return names;
}

/* An unknown member might be a restriction, so it is refused. */
static bool read_member(json_object *key, const char *name, json_object *value,
                        struct tenant *tenant)
{
    const char *text = json_text(value);
    int64_t time;

    if (!strcmp(name, "id"))
        return is_hex(text, ID_DIGITS) && memccpy(tenant->id, text, 0, sizeof(tenant->id));
    if (!strcmp(name, "name"))
        return key_is_name(text) && memccpy(tenant->name, text, 0, sizeof(tenant->name));
    if (!strcmp(name, "sha256"))
        return is_hex(text, sizeof(tenant->secret) - 1) &&
               memccpy(tenant->secret, text, 0, sizeof(tenant->secret));
    if (!strcmp(name, "created") || !strcmp(name, "revoked"))
        return read_time(value, &time);
    if (!strcmp(name, "expires"))
        return read_time(value, &tenant->expires);
    if (!strcmp(name, "max_running"))
        return read_quota(key, name, INT32_MAX, &tenant->quotas.running);
    if (!strcmp(name, "max_memory"))
        return read_quota(key, name, INT64_MAX, &tenant->quotas.memory);
    if (!strcmp(name, "max_per_minute"))
        return read_quota(key, name, INT32_MAX, &tenant->quotas.per_minute);
    if (!strcmp(name, "admin")) {
        tenant->admin = json_get_flag(key, name);
        return json_object_is_type(value, json_type_boolean);
    }
    if (!strcmp(name, "policy"))
        return text && *text == '/';
    return !strcmp(name, "approves") && is_list_of_names(value);
}

int key_parse(json_object *key, struct tenant *tenant, struct error *err)
{
    if (!json_get_text(key, "id") || !json_get_text(key, "name") || !json_get_text(key, "sha256"))
        return fail(err, ERROR_BAD_KEYS, "a key needs \"id\", \"name\" and \"sha256\"");
    tenant->expires = INT64_MAX;
    json_object_object_foreach (key, name, value) {
        if (!read_member(key, name, value, tenant))
            return fail(err, ERROR_BAD_KEYS,
                        "\"%.80s\" is not a member of a key, or has a bad value", name);
    }
    return 0;
}

static int check_keys(json_object *document, struct error *err)
{
    json_object *keys = json_get(document, "keys", json_type_array);
    SCOPED_JSON json_object *ids = json_new_object();
    int64_t version;

    if (json_get_int(document, "version", KEYS_VERSION + 1, INT64_MAX, &version))
        return fail(err, ERROR_BAD_KEYS, "a later mayfly wrote it");
    if (!keys || !json_get_int(document, "version", KEYS_VERSION, KEYS_VERSION, &version))
        return fail(err, ERROR_BAD_KEYS, "it was not made by 'mayfly key create'");
    if (json_object_array_length(keys) > KEYS_MAX)
        return fail(err, ERROR_BAD_KEYS, "it may hold %d keys: delete the revoked ones", KEYS_MAX);
    for (size_t i = 0; i < json_object_array_length(keys); i++) {
        struct tenant tenant = {0};
        if (key_parse(json_object_array_get_idx(keys, i), &tenant, err) < 0)
            return fail_within(err, "keys[%zu]", i);
        if (json_get_flag(ids, tenant.id))
            return fail(err, ERROR_BAD_KEYS, "two keys have the id %s", tenant.id);
        json_set_flag(ids, tenant.id, true);
    }
    return 0;
}

json_object *keys_read(const char *path, struct error *err)
{
    SCOPED_BUFFER struct buffer text = {0};
    SCOPED_JSON json_object *document = NULL;

    if (buffer_read_file(&text, path, FILE_SIZE_MAX, err) == 0 &&
        document_parse(text.data, text.size, &document, err) == 0 && check_keys(document, err) == 0)
        return json_object_get(json_get(document, "keys", json_type_array));
    error_prefix(err, "cannot use the keys in %s", path);
    err->code = ERROR_BAD_KEYS;
    return NULL;
}

json_object *keys_list(const char *path, struct error *err)
{
    json_object *keys = keys_read(path, err);

    for (size_t i = 0; i < json_length(keys); i++)
        json_object_object_del(json_object_array_get_idx(keys, i), "sha256");
    return keys;
}

json_object *key_describe(const struct key_settings *settings)
{
    json_object *key = json_new_object();

    json_set_text(key, "name", settings->name);
    if (settings->policy)
        json_set_text(key, "policy", settings->policy);
    if (settings->quotas.running)
        json_set_int(key, "max_running", (int64_t)settings->quotas.running);
    if (settings->quotas.memory)
        json_set_int(key, "max_memory", (int64_t)settings->quotas.memory);
    if (settings->quotas.per_minute)
        json_set_int(key, "max_per_minute", (int64_t)settings->quotas.per_minute);
    if (settings->expires)
        json_set_text(key, "expires", calendar_format(settings->expires).text);
    if (settings->approves)
        json_set(key, "approves", json_copy(settings->approves));
    if (settings->admin)
        json_set_flag(key, "admin", true);
    return key;
}

struct edit {
    char path[PATH_MAX]; /* with its links resolved, so that they survive */
    int folder;          /* locked, since the file itself is replaced */
    json_object *keys;
};

static void edit_close(struct edit *edit)
{
    fd_close(&edit->folder);
    json_release(&edit->keys);
}

static int edit_open(struct edit *edit, const char *path, bool locks, struct error *err)
{
    char folder[PATH_MAX];

    if (!pathname_resolve(path, edit->path))
        return fail_errno(err, "cannot tell where %s leads", path);
    memcpy(folder, edit->path, sizeof(folder));
    edit->folder = open(dirname(folder), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (edit->folder < 0 || (locks && flock(edit->folder, LOCK_EX) < 0))
        return fail_errno(err, "cannot use the folder of %s", path);
    bool missing = access(edit->path, F_OK) < 0 && errno == ENOENT;
    edit->keys = missing ? json_new_array() : keys_read(path, err);
    return edit->keys ? 0 : -1;
}

/* Copies the old file's owner and mode: the server may run as another user than the editor. */
static int copy_permissions(int fd, const char *path)
{
    struct stat old;

    if (stat(path, &old) < 0)
        return 0;
    return fchown(fd, old.st_uid, old.st_gid) < 0 ? -1 : fchmod(fd, old.st_mode & ACCESSPERMS);
}

/* Replaces the file atomically. Sets errno on failure. */
static int replace_file(const char *path, const char *text, size_t size)
{
    char temporary[PATH_MAX + 8];

    snprintf(temporary, sizeof(temporary), "%s.XXXXXX", path);
    SCOPED_FD int fd = mkostemp(temporary, O_CLOEXEC);
    if (fd < 0)
        return -1;
    if (copy_permissions(fd, path) == 0 && fd_write_all(fd, text, size) == 0 &&
        fd_write_all(fd, "\n", 1) == 0 && fsync(fd) == 0 && rename(temporary, path) == 0)
        return 0;
    const int cause = errno;
    unlink(temporary);
    errno = cause;
    return -1;
}

static int fail_to_save(const struct edit *edit, struct error *err)
{
    error_set_errno(err, "cannot write %s, which is unchanged", edit->path);
    if (errno != ENOSPC && errno != EDQUOT)
        return -1;
    err->code = ERROR_DISK_FULL;
    return fail_within(err, "the disk is full, so free some space and try again");
}

/* The confined server cannot write the file. Its spawner calls keys_save_for_server(). */
static int save_through_spawner(const char *text, size_t size, struct error *err)
{
    SCOPED_FD int draft = memfd_create("keys", MFD_CLOEXEC);

    if (draft < 0 || fd_write_at(draft, text, size, 0) < 0)
        return fail_errno(err, "cannot pass the keys on");
    return spawner_call(&SPAWNER_CALL(SPAWNER_SAVE_KEYS, .fds = {{draft}, 1}), err);
}

static int edit_save(const struct edit *edit, size_t size_max, struct error *err)
{
    SCOPED_JSON json_object *document = json_new_object();
    size_t size;

    json_set_int(document, "version", KEYS_VERSION);
    json_set(document, "keys", json_object_get(edit->keys));
    if (check_keys(document, err) < 0)
        return fail_within(err, "cannot write %s", edit->path);
    const char *text = json_format(document, true, &size);
    if (size >= size_max)
        return fail(err, ERROR_TOO_LARGE, "the file of keys may have %s",
                    units_format_size(size_max).text);
    if (spawner_is_attached())
        return save_through_spawner(text, size, err);
    while (replace_file(edit->path, text, size) < 0) {
        if (!reserve_release(RESERVE_FOR_KEYS))
            return fail_to_save(edit, err);
    }
    if (fsync(edit->folder) < 0 && errno != EINVAL)
        return fail_errno(err,
                          "%s was changed, but a power cut could undo that: cannot sync its folder",
                          edit->path);
    return 0;
}

json_object *keys_list_policies(json_object *keys)
{
    json_object *paths = json_new_object();

    for (size_t i = 0; i < json_length(keys); i++) {
        const char *path = json_get_text(json_object_array_get_idx(keys, i), "policy");
        if (path)
            json_set_flag(paths, path, true);
    }
    return paths;
}

int keys_save_for_server(const char *path, int draft, struct error *err)
{
    SCOPED(edit_close) struct edit edit = {.folder = -1};
    SCOPED_BUFFER struct buffer text = {0};
    SCOPED_JSON json_object *document = NULL;

    if (buffer_read_fd(&text, draft, "the keys", FILE_SIZE_MAX, err) < 0 ||
        document_parse(text.data, text.size, &document, err) < 0 || check_keys(document, err) < 0 ||
        edit_open(&edit, path, false, err) < 0)
        return -1;
    SCOPED_JSON json_object *before = keys_list_policies(edit.keys);
    json_release(&edit.keys);
    edit.keys = json_object_get(json_get(document, "keys", json_type_array));
    SCOPED_JSON json_object *after = keys_list_policies(edit.keys);
    json_object_object_foreach (after, policy, flag) {
        (void)flag;
        if (!json_get_flag(before, policy))
            return fail(err, ERROR_FORBIDDEN, "the server may not add a policy to the keys");
    }
    return edit_save(&edit, FILE_SIZE_MAX, err);
}

static json_object *find_unrevoked(json_object *keys, const char *name)
{
    for (size_t i = 0; i < json_object_array_length(keys); i++) {
        json_object *key = json_object_array_get_idx(keys, i);
        if (!json_get_text(key, "revoked") && !strcmp(json_get_text(key, "name"), name))
            return key;
    }
    return NULL;
}

static int fail_name(const char *name, struct error *err)
{
    return fail(err, ERROR_BAD_USAGE,
                "'%.80s' cannot name a key: use 1 to 64 letters, digits and ._-@",
                name ? name : "");
}

static int check_names(const struct key_settings *settings, struct error *err)
{
    if (!key_is_name(settings->name))
        return fail_name(settings->name, err);
    for (size_t i = 0; i < json_length(settings->approves); i++) {
        const char *name = json_text(json_object_array_get_idx(settings->approves, i));
        if (!name || (!key_is_name(name) && strcmp(name, "*") != 0))
            return fail_name(name, err);
    }
    return 0;
}

/* A full file gives up the entry of its oldest revoked key, which grants nothing. */
static int make_room(json_object *keys, const char *name, struct error *err)
{
    if (find_unrevoked(keys, name))
        return fail(err, ERROR_CONFLICT, "there is a key named '%s' already", name);
    if (json_length(keys) < KEYS_MAX)
        return 0;
    for (size_t i = 0; i < json_length(keys); i++) {
        if (json_get_text(json_object_array_get_idx(keys, i), "revoked"))
            return json_object_array_del_idx(keys, i, 1);
    }
    return fail(err, ERROR_QUOTA_EXCEEDED, "there may be %d keys: revoke some", KEYS_MAX);
}

/* Saves the file, and returns `key`, which is one of its entries. */
static json_object *edit_finish(const struct edit *edit, json_object *key, struct error *err)
{
    if (edit_save(edit,
                  json_get_text(key, "revoked") ? FILE_SIZE_MAX : FILE_SIZE_MAX - ROOM_TO_REVOKE,
                  err) < 0)
        return NULL;
    json_object_object_del(key, "sha256");
    return json_object_get(key);
}

json_object *keys_add(const char *path, const struct key_settings *settings, struct buffer *secret,
                      struct error *err)
{
    SCOPED(edit_close) struct edit edit = {.folder = -1};
    char hex[SECRET_DIGITS + 1];

    if (check_names(settings, err) < 0 || edit_open(&edit, path, true, err) < 0 ||
        make_room(edit.keys, settings->name, err) < 0)
        return NULL;
    json_object *key = key_describe(settings);
    random_hex(hex, SECRET_DIGITS);
    buffer_printf(secret, SECRET_PREFIX "%s", hex);
    random_hex(hex, ID_DIGITS);
    json_set_text(key, "id", hex);
    /* The secret is random and long, so a slow hash would add nothing. */
    json_set_text(key, "sha256", sha256_of(secret->data, secret->size).hex);
    json_set_text(key, "created", calendar_format(calendar_now()).text);
    json_append(edit.keys, key);
    return edit_finish(&edit, key, err);
}

json_object *keys_revoke(const char *path, const char *name, struct error *err)
{
    SCOPED(edit_close) struct edit edit = {.folder = -1};

    if (edit_open(&edit, path, true, err) < 0)
        return NULL;
    json_object *key = find_unrevoked(edit.keys, name);
    if (!key) {
        error_set(err, ERROR_NOT_FOUND, "%s has no key named '%.80s' to revoke", path, name);
        return NULL;
    }
    json_set_text(key, "revoked", calendar_format(calendar_now()).text);
    return edit_finish(&edit, key, err);
}
