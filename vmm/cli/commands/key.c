/* mayfly key: the API keys of `mayfly serve`. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/paths.h"
#include "vmm/base/reserve.h"
#include "vmm/cli/command.h"
#include "vmm/cli/display.h"
#include "vmm/server/keys.h"

static struct {
    bool json;
    bool admin;
    const char *keys;
    const char *policy;
    const char *approves;
    unsigned max_running;
    unsigned max_per_minute;
    uint64_t max_memory;
    int64_t expires;
} given;

#define KEYS_OPTION                                                                                \
    {                                                                                              \
        "--keys FILE", option_once, &given.keys,                                                   \
            "the file of keys ($MAYFLY_KEYS, or keys.json in the state folder)", "$MAYFLY_KEYS"    \
    }

static const char *find_keys_file(char default_path[PATH_MAX], struct error *err)
{
    if (given.keys)
        return given.keys;
    SCOPED_FD int state = paths_open_state(".", err);
    return state < 0 || keys_default_path(default_path, err) < 0 ? NULL : default_path;
}

/* Checks the policy, and finds its absolute path. Symlinks are not resolved, so pointing one at a
 * new policy takes effect. */
static int find_policy(const char *path, struct buffer *absolute, struct error *err)
{
    SCOPED_POLICY struct policy *policy = policy_load(path, err);
    char cwd[PATH_MAX] = "";

    if (!policy)
        return -1;
    if (*path != '/' && !getcwd(cwd, sizeof(cwd)))
        return fail_errno(err, "cannot tell where %s is", path);
    buffer_printf(absolute, "%s%s%s", cwd, *cwd ? "/" : "", path);
    return 0;
}

static int read_count(void *count, const char *value, struct error *err)
{
    if (option_parse_number(value, 1, INT32_MAX, count, err) < 0)
        return fail(err, ERROR_BAD_USAGE, "'%s' is not a whole number above 0", value);
    return 0;
}

static json_object *split_names(const char *list)
{
    SCOPED_FREE char *copy = text_copy(list);
    json_object *names = json_new_array();
    char *rest = copy;

    for (const char *name; (name = strsep(&rest, ","));)
        json_append_text(names, name);
    return names;
}

static int create(char **operands, struct error *err)
{
    SCOPED_JSON json_object *approves = given.approves ? split_names(given.approves) : NULL;
    SCOPED_BUFFER struct buffer policy = {0};
    SCOPED_BUFFER struct buffer secret = {0};
    char default_path[PATH_MAX];

    if (given.policy && find_policy(given.policy, &policy, err) < 0)
        return -1;
    const struct key_settings settings = {
        .name = operands[0],
        .policy = policy.data,
        .quotas = {.running = given.max_running,
                   .memory = given.max_memory,
                   .per_minute = given.max_per_minute},
        .expires = given.expires ? calendar_now() + given.expires : 0,
        .approves = approves,
        .admin = given.admin,
    };
    const char *path = find_keys_file(default_path, err);
    SCOPED_JSON json_object *key = path ? keys_add(path, &settings, &secret, err) : NULL;
    if (!key)
        return -1;
    puts(secret.data);
    /* Fill the state folder's reserve file, so that the key can be revoked even on a full disk. */
    struct error ignored;
    SCOPED_FD int state = path == default_path ? paths_open_state(".", &ignored) : -1;
    if (state >= 0)
        reserve_fill(state);
    return 0;
}

static void print_key(json_object *key)
{
    printf("%s\n", json_get_text(key, "name"));
    json_object_object_foreach (key, member, value) {
        if (!strcmp(member, "name"))
            continue;
        printf("  %s: ", member);
        display_value(value);
        putchar('\n');
    }
}

static int list(char **operands, struct error *err)
{
    char default_path[PATH_MAX];
    const char *path = find_keys_file(default_path, err);

    (void)operands;
    if (!path)
        return -1;
    const bool none_yet = path == default_path && access(path, F_OK) < 0 && errno == ENOENT;
    SCOPED_JSON json_object *keys = none_yet ? json_new_array() : keys_list(path, err);
    if (!keys)
        return -1;
    for (size_t i = 0; !given.json && i < json_length(keys); i++)
        print_key(json_object_array_get_idx(keys, i));
    if (given.json)
        display_json(keys);
    return 0;
}

static int revoke_key(char **operands, struct error *err)
{
    char default_path[PATH_MAX];
    const char *path = find_keys_file(default_path, err);
    SCOPED_JSON json_object *key = path ? keys_revoke(path, operands[0], err) : NULL;

    return key ? 0 : -1;
}

static const struct command create_action = {
    .name = "key create",
    .summary = "make a key, and print it",
    .usage = "[options] NAME",
    .description = "Makes a key and prints it, once: only its hash is kept.\n",
    .examples = "# A key with its own policy and a quota\n"
                "mayfly key create my-agent --policy policy.json --max-running 4 --expires 90d\n",
    .options = OPTIONS(
        KEYS_OPTION,
        {"--policy FILE", option_once, &given.policy,
         "the key's own policy (the server's --policy)", NULL},
        {"--max-running N", read_count, &given.max_running,
         "its runs and sessions at once, queued ones included", NULL},
        {"--max-memory SIZE", option_size, &given.max_memory, "the memory of all of those", NULL},
        {"--max-per-minute N", read_count, &given.max_per_minute,
         "how many it may start in a minute", NULL},
        {"--expires TIME", option_duration, &given.expires, "how long it lasts, such as 90d", NULL},
        {"--approves NAME,...", option_once, &given.approves,
         "the other keys whose calls it may approve, or '*'", NULL},
        {"--admin", option_flag, &given.admin,
         "it may list and kill any sandbox, read the audit log, and manage keys", NULL}),
    .operands_min = 1,
    .needs = "a NAME for the key",
    .operands_max = 1,
    .run = create,
};

static const struct command list_action = {
    .name = "key list",
    .summary = "list the keys",
    .description = "Lists the keys by name, with their policies and quotas.\n",
    .examples = "# See which keys there are\n"
                "mayfly key list\n",
    .options = OPTIONS(KEYS_OPTION, {"--json", option_flag, &given.json, "print JSON", NULL}),
    .run = list,
};

static const struct command revoke_action = {
    .name = "key revoke",
    .summary = "remove a key",
    .usage = "[options] NAME",
    .description = "Removes a key. A server that is running ends that key's runs within 2 s.\n",
    .examples = "# Withdraw a key\n"
                "mayfly key revoke my-agent\n",
    .options = OPTIONS(KEYS_OPTION),
    .operands_min = 1,
    .needs = "the NAME of a key",
    .operands_max = 1,
    .run = revoke_key,
};

const struct command command_key = {
    .name = "key",
    .summary = "create, list and revoke the server's API keys",
    .description = "Clients of 'mayfly serve' need a key. A server that is running takes changes "
                   "within 2 s.\n",
    .actions = ACTIONS(&create_action, &list_action, &revoke_action),
};
