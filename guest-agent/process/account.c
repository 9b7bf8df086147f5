#include "guest-agent/process/account.h"

#include <errno.h>
#include <grp.h>
#include <pwd.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"

static void close_file(FILE **file)
{
    if (*file)
        fclose(*file);
}

/* fgetgrent() is not thread-safe, but the agent has one thread. */
static const struct group *next_group(FILE *file)
{
    /* cppcheck-suppress fgetgrentCalled */
    return file ? fgetgrent(file) : NULL;
}

static bool parse_id(const char *text, unsigned *id)
{
    if (!*text || text[strspn(text, "0123456789")])
        return false;
    unsigned long long number = strtoull(text, NULL, 10);
    *id = (unsigned)number;
    return number < UINT32_MAX;
}

/* The entry lasts until the next call. */
static const struct passwd *find_user(const char *user)
{
    SCOPED(close_file) FILE *file = fopen("/etc/passwd", "re");
    const struct passwd *entry = NULL;
    uid_t uid;
    bool numeric = parse_id(user, &uid);

    /* cppcheck-suppress fgetpwentCalled */
    while (file && (entry = fgetpwent(file))) {
        if (numeric ? entry->pw_uid == uid : !strcmp(entry->pw_name, user))
            break;
    }
    return entry;
}

static bool find_group(const char *group, gid_t *gid)
{
    if (parse_id(group, gid))
        return true;
    SCOPED(close_file) FILE *file = fopen("/etc/group", "re");
    for (const struct group *entry; (entry = next_group(file));) {
        if (!strcmp(entry->gr_name, group)) {
            *gid = entry->gr_gid;
            return true;
        }
    }
    return false;
}

static void add_memberships(const char *user, struct account *account)
{
    SCOPED(close_file) FILE *file = fopen("/etc/group", "re");

    for (const struct group *entry; (entry = next_group(file));) {
        for (char **member = entry->gr_mem; *member; member++) {
            if (!strcmp(*member, user) && entry->gr_gid != account->gid &&
                account->group_count < ACCOUNT_GROUPS_MAX)
                account->groups[account->group_count++] = entry->gr_gid;
        }
    }
}

int account_find(const char *spec, struct account *account, struct error *err)
{
    size_t length = strcspn(spec, ":");
    const char *group = spec + length + (spec[length] == ':');
    SCOPED_FREE char *user = length ? text_copy_n(spec, length) : text_copy("0");

    const struct passwd *entry = find_user(user);
    account->uid = entry ? entry->pw_uid : 0;
    account->gid = entry ? entry->pw_gid : 0;
    if (!entry && !parse_id(user, &account->uid) && strcmp(user, "root") != 0)
        return fail(err, ERROR_BAD_USER, "the image has no user named '%s'", user);
    if (*group && !find_group(group, &account->gid))
        return fail(err, ERROR_BAD_USER, "the image has no group named '%s'", group);

    const char *home = entry && entry->pw_dir && *entry->pw_dir ? entry->pw_dir : "/";
    snprintf(account->home, sizeof(account->home), "%s", home);
    account->groups[0] = account->gid;
    account->group_count = 1;
    if (entry && !*group)
        add_memberships(entry->pw_name, account);
    return 0;
}

int account_of_request(json_object *request, struct account *account, struct error *err)
{
    const char *user = json_get_text(request, "user");

    if (account_find(user ? user : "", account, err) == 0)
        return 0;
    return json_get_flag(request, "user_optional") ? account_find("", account, err) : -1;
}

bool account_resolve(const struct account *account, const char *path, char absolute[PATH_MAX])
{
    if (path[0] == '~' && (path[1] == '/' || !path[1]))
        path += 1 + strspn(path + 1, "/");
    return pathname_fold(account->home, path, absolute);
}

/* The last lookup is cached, since the files of a folder mostly have one owner. */
struct name_cache {
    unsigned id;
    char text[LOGIN_NAME_MAX];
};

static bool is_cached(struct name_cache *cache, unsigned id)
{
    if (*cache->text && cache->id == id)
        return true;
    cache->id = id;
    snprintf(cache->text, sizeof(cache->text), "%u", id);
    return false;
}

const char *account_user_name(uid_t uid)
{
    static struct name_cache cache;
    const struct passwd *entry = is_cached(&cache, uid) ? NULL : find_user(cache.text);

    if (entry)
        snprintf(cache.text, sizeof(cache.text), "%s", entry->pw_name);
    return cache.text;
}

const char *account_group_name(gid_t gid)
{
    static struct name_cache cache;
    SCOPED(close_file) FILE *file = is_cached(&cache, gid) ? NULL : fopen("/etc/group", "re");

    for (const struct group *entry; (entry = next_group(file));) {
        if (entry->gr_gid == gid) {
            snprintf(cache.text, sizeof(cache.text), "%s", entry->gr_name);
            break;
        }
    }
    return cache.text;
}

int account_make_folders(const struct account *account, const char *path)
{
    SCOPED_FREE char *prefix = text_copy(path);

    for (char *end = prefix; *end;) {
        end = strchrnul(end + 1, '/');
        char kept = *end;
        *end = '\0';
        if (mkdir(prefix, 0755) == 0 ? chown(prefix, account->uid, account->gid) < 0
                                     : errno != EEXIST)
            return -1;
        *end = kept;
    }
    return 0;
}
