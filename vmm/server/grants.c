#include "vmm/server/grants.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "vmm/audit/live.h"
#include "vmm/audit/tail.h"
#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/base/pathname.h"
#include "vmm/base/paths.h"
#include "vmm/base/thread.h"
#include "vmm/policy/history.h"
#include "vmm/policy/hook.h"
#include "vmm/sandbox/egress_plan.h"
#include "vmm/sandbox/store.h"

#define FOUR_DIGITS "[0-9][0-9][0-9][0-9]"
#define ARCHIVE "." FOUR_DIGITS FOUR_DIGITS FOUR_DIGITS

const char *const server_folders[] = {STORE_FOLDER,  HISTORY_FOLDER, "approvals",
                                      "audit-heads", "runs",         NULL};

/* Each of these is a JSON object that is used as a set, or NULL while it is empty. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static json_object *named[GRANT_KINDS];
static json_object *resolved[GRANT_KINDS]; /* wherever those names have led */
static json_object *secrets;
static json_object *pull_patterns;
static json_object *hooks;

static json_object *made(json_object **set)
{
    return *set ? *set : (*set = json_new_object());
}

static void add_resolved(enum grant kind, const char *path)
{
    char real[PATH_MAX];

    if (!pathname_resolve(path, real))
        return;
    json_set_flag(made(&resolved[kind]), real, true);
    if (kind == GRANT_WRITE)
        json_set_flag(made(&resolved[GRANT_LIST]), dirname(real), true);
}

void grants_add_path(enum grant kind, const char *path)
{
    HOLD(&mutex);

    if (!path)
        return;
    json_set_flag(made(&named[kind]), path, true);
    add_resolved(kind, path);
}

/* The other names of a written file: see vmm/audit/archive.h and vmm/server/keys.c. */
static bool is_copy_suffix(const char *suffix)
{
    static const char *const patterns[] = {".new", ARCHIVE, ARCHIVE ".gz", ARCHIVE ".part",
                                           ARCHIVE ".next"};

    for (size_t i = 0; i < ARRAY_LEN(patterns); i++) {
        if (fnmatch(patterns[i], suffix, 0) == 0)
            return true;
    }
    return false;
}

static bool is_covered(enum grant kind, const char *path)
{
    char start[PATH_MAX];

    snprintf(start, sizeof(start), "%s", path);
    for (size_t length = strlen(start); length > 0; start[--length] = '\0') {
        const char *rest = path + length;
        const bool may_end_here =
            !*rest || (kind == GRANT_WRITE ? *rest == '.' && is_copy_suffix(rest)
                                           : *rest == '/' && kind != GRANT_LIST);
        if (may_end_here && json_get_flag(resolved[kind], start))
            return true;
    }
    return false;
}

static bool has_no_link(const char *path)
{
    char real[PATH_MAX];

    return pathname_resolve(path, real) && !strcmp(path, real);
}

bool grants_allow_path(enum grant kind, const char *path)
{
    if (!has_no_link(path))
        return false;
    HOLD(&mutex);
    if (is_covered(kind, path))
        return true;
    /* A link may have been moved, which is how Kubernetes updates a mounted file. */
    for (enum grant each = 0; each < GRANT_KINDS; each++) {
        json_object_object_foreach (made(&named[each]), name, flag) {
            (void)flag;
            add_resolved(each, name);
        }
    }
    return is_covered(kind, path);
}

bool grants_is_server_path(const char *path)
{
    char state[PATH_MAX];
    char folder[PATH_MAX + NAME_MAX + 1];
    char real[PATH_MAX];
    struct error ignored;

    if (!has_no_link(path) || paths_state(state, &ignored) < 0)
        return false;
    for (const char *const *name = server_folders; *name; name++) {
        snprintf(folder, sizeof(folder), "%s/%s", state, *name);
        if (pathname_resolve(folder, real) && pathname_is_within(path, real))
            return true;
    }
    return false;
}

static int fail_writable(const char *path, struct error *err)
{
    return fail(err, ERROR_BAD_POLICY,
                "the server can change %s, so it is not trusted as a policy: move it", path);
}

static void add_paths(enum grant kind, const struct names *paths)
{
    for (size_t i = 0; i < paths->count; i++)
        grants_add_path(kind, paths->items[i]);
}

static void add_commands(const struct policy *policy)
{
    const struct approval_settings *approvals = &policy->approvals;
    HOLD(&mutex);

    for (const struct secret *secret = policy->secrets; secret; secret = secret->next) {
        SCOPED_JSON json_object *source = egress_plan_source(secret);
        json_set_flag(made(&secrets), json_format(source, false, NULL), true);
    }
    for (size_t i = 0; policy->pull && i < policy->images.count; i++)
        json_set_flag(made(&pull_patterns), policy->images.items[i], true);
    if (approvals->hook.count == 0)
        return;
    json_object *hook = json_new_array();
    json_append_text(hook, approvals->hook_folder);
    for (size_t i = 0; i < approvals->hook.count; i++)
        json_append_text(hook, approvals->hook.items[i]);
    json_set(made(&hooks), hook_digest(approvals).hex, hook);
}

static bool is_written(const char *path)
{
    HOLD(&mutex);

    return is_covered(GRANT_WRITE, path);
}

int grants_add_policy(const struct policy *policy, struct error *err)
{
    /* A key that only approves has an empty policy. */
    if (!policy->path)
        return 0;
    if (grants_is_server_path(policy->path) || is_written(policy->path))
        return fail_writable(policy->path, err);
    add_paths(GRANT_READ, &policy->files);
    for (const struct tool *tool = policy->tools; tool; tool = tool->next)
        add_paths(GRANT_READ, &tool->files);
    for (const struct webhook_rule *rule = policy->webhooks; rule; rule = rule->next)
        grants_add_path(GRANT_READ, rule->ca_file);
    grants_add_path(GRANT_READ, policy->audit.key_file);
    grants_add_path(GRANT_WRITE, policy->audit.file);
    add_commands(policy);
    return 0;
}

int grants_load_policy(const char *path, struct error *err)
{
    char start[PATH_MAX];
    char real[PATH_MAX];

    /* The server could redirect a path that passes through its folders, or through its descriptors
     * in /proc, between this check and the read. */
    for (size_t length = 1; length <= strlen(path); length++) {
        if (path[length] && path[length] != '/')
            continue;
        snprintf(start, sizeof(start), "%.*s", (int)length, path);
        if (!pathname_resolve(start, real))
            return fail_errno(err, "cannot find %s", path);
        if (grants_is_server_path(real) || pathname_is_within(real, "/proc"))
            return fail_writable(path, err);
    }
    SCOPED_POLICY struct policy *policy = policy_load(path, err);
    return policy ? grants_add_policy(policy, err) : -1;
}

int grants_adopt_log(const char *path, const char *key_file, struct error *err)
{
    SCOPED(seal_key_wipe) struct seal_key key = {0};
    struct seal last = {0};
    struct stat info;

    if (!has_no_link(path) || grants_is_server_path(path) ||
        (key_file && (!has_no_link(key_file) || grants_is_server_path(key_file))))
        return fail(err, ERROR_DENIED, "%s is not an audit log that the server may use", path);
    SCOPED_FD int log = live_open(path, O_RDONLY, err);
    if (log < 0 || fstat(log, &info) < 0 ||
        tail_check_opening(log, (uint64_t)info.st_size, err) < 0 ||
        tail_find(log, (uint64_t)info.st_size, UINT64_MAX, &last, err) < 0 ||
        seal_key_read(&key, key_file, err) < 0 || seal_check_usable(&last, &key, err) < 0)
        return fail(err, ERROR_DENIED, "%s is not an audit log that the server may use", path);
    grants_add_path(GRANT_WRITE, path);
    grants_add_path(GRANT_READ, key_file);
    return 0;
}

bool grants_allow_secret(json_object *source)
{
    HOLD(&mutex);

    return json_get_flag(secrets, json_format(source, false, NULL));
}

bool grants_allow_pull(const char *image)
{
    HOLD(&mutex);

    json_object_object_foreach (made(&pull_patterns), name, flag) {
        const struct policy policy = {.images = {(const char *[]){name}, 1}};

        (void)flag;
        if (policy_find_image(&policy, image) >= 0)
            return true;
    }
    return false;
}

json_object *grants_find_hook(const char *digest)
{
    HOLD(&mutex);

    return json_copy(json_get(hooks, digest, json_type_array));
}

json_object *grants_list_paths(enum grant kind)
{
    json_object *paths = json_new_array();
    HOLD(&mutex);

    json_object_object_foreach (made(&named[kind]), name, flag) {
        (void)flag;
        json_append_text(paths, name);
    }
    return paths;
}
