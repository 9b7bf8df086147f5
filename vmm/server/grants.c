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
#include "vmm/sandbox/volume_store.h"
#include "vmm/server/keys.h"

#define FOUR_DIGITS "[0-9][0-9][0-9][0-9]"
#define ARCHIVE "." FOUR_DIGITS FOUR_DIGITS FOUR_DIGITS

const char *const server_folders[] = {STORE_FOLDER, HISTORY_FOLDER, "approvals", "audit-heads",
                                      "runs",       VOLUME_FOLDER,  "e2b",       NULL};

/* Each of these is a JSON object that is used as a set, or NULL while it is empty. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static json_object *named[GRANT_KINDS];
static json_object *resolved[GRANT_KINDS]; /* wherever those names have led */
static json_object *policy_paths;          /* that the file of keys has named */
static json_object *secrets;
static json_object *pull_patterns;
static json_object *hooks;

static json_object *made(json_object **set)
{
    return *set ? *set : (*set = json_new_object());
}

/* The mutex is not held meanwhile, since a network file system may hang. */
static void add_resolved(enum grant kind, const char *path)
{
    char real[PATH_MAX];

    if (!pathname_resolve(path, real))
        return;
    HOLD(&mutex);
    json_set_flag(made(&resolved[kind]), real, true);
    if (kind == GRANT_WRITE || kind == GRANT_KEYS)
        json_set_flag(made(&resolved[GRANT_LIST]), dirname(real), true);
}

void grants_add_path(enum grant kind, const char *path)
{
    if (!path)
        return;
    add_resolved(kind, path);
    HOLD(&mutex);
    json_set_flag(made(&named[kind]), path, true);
}

/* See vmm/audit/archive.h. */
static bool is_archive_suffix(const char *suffix)
{
    static const char *const patterns[] = {ARCHIVE, ARCHIVE ".gz", ARCHIVE ".part",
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
    HOLD(&mutex);

    snprintf(start, sizeof(start), "%s", path);
    for (size_t length = strlen(start); length > 0; start[--length] = '\0') {
        const char *rest = path + length;
        const bool may_end_here =
            !*rest || (kind == GRANT_WRITE ? *rest == '.' && is_archive_suffix(rest)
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

/* `kinds` has a bit for each. */
static bool is_covered_by_any(unsigned kinds, const char *path)
{
    for (enum grant kind = 0; kind < GRANT_KINDS; kind++) {
        if ((kinds & 1U << kind) && is_covered(kind, path))
            return true;
    }
    return false;
}

static bool allows(unsigned kinds, const char *path)
{
    if (!has_no_link(path))
        return false;
    if (is_covered_by_any(kinds, path))
        return true;
    /* A link may have been moved, which is how Kubernetes updates a mounted file. */
    for (enum grant kind = 0; kind < GRANT_KINDS; kind++) {
        SCOPED_JSON json_object *paths = grants_list_paths(kind);
        for (size_t i = 0; i < json_length(paths); i++)
            add_resolved(kind, json_text(json_object_array_get_idx(paths, i)));
    }
    return is_covered_by_any(kinds, path);
}

bool grants_allow_path(enum grant kind, const char *path)
{
    return allows(1U << kind, path);
}

bool grants_allow_reading(const char *path)
{
    return allows(~0U, path);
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

int grants_add_policy(const struct policy *policy, struct error *err)
{
    for (size_t i = 0; i < policy->files.count; i++) {
        const char *path = policy->files.items[i];
        if (grants_is_server_path(path) ||
            is_covered_by_any(1U << GRANT_WRITE | 1U << GRANT_IMAGE, path))
            return fail(err, ERROR_BAD_POLICY,
                        "the server can change %s, so it is not trusted as a policy: move it",
                        path);
    }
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

/* Remembers the paths in `latest`, which it takes, unless that is NULL. */
static bool is_in_keys(const char *path, json_object *latest)
{
    HOLD(&mutex);

    if (latest) {
        json_release(&policy_paths);
        policy_paths = latest;
    }
    return json_get_flag(policy_paths, path);
}

int grants_load_policy(const struct key_sources *sources, const char *path, struct error *err)
{
    const bool is_option = sources->policy_file && !strcmp(path, sources->policy_file);

    if (!is_option && !is_in_keys(path, NULL)) {
        SCOPED_JSON json_object *keys =
            sources->keys_file ? keys_read(sources->keys_file, err) : NULL;
        if (!is_in_keys(path, keys_list_policies(keys)))
            return fail(err, ERROR_BAD_POLICY, "neither --policy nor a key names %s", path);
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
        is_covered_by_any(1U << GRANT_READ | 1U << GRANT_KEYS | 1U << GRANT_IMAGE, path) ||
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

/* Whether `source` is what --secret gives with no policy: a variable, and nothing more. */
static bool is_variable(json_object *source)
{
    const struct secret secret = {.from_env = json_get_text(source, "from_env"),
                                  .is_aws = json_get_flag(source, "aws")};
    SCOPED_JSON json_object *plain = egress_plan_source(&secret);

    return secret.from_env && json_object_equal(source, plain);
}

bool grants_allow_secret(json_object *source)
{
    SCOPED_TENANT struct tenant *tenant = tenants_find(PRIVATE_KEY);

    if (tenant && tenant->is_unrestricted)
        return is_variable(source);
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
