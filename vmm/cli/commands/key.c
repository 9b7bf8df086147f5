/* mayfly key: the API keys of `mayfly serve`. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/paths.h"
#include "vmm/base/reserve.h"
#include "vmm/cli/actions.h"
#include "vmm/cli/command.h"
#include "vmm/cli/display.h"
#include "vmm/server/keys.h"

#define KEYS_HELP "the file of keys ($MAYFLY_KEYS, or keys.json in the state folder)"

enum {
    KEYS,
    JSON = 1,
    POLICY = 1,
    MAX_RUNNING,
    MAX_MEMORY,
    MAX_PER_MINUTE,
    EXPIRES,
    APPROVES,
};

static const char *find_keys_file(const struct action_arguments *arguments,
                                  char default_path[PATH_MAX], struct error *err)
{
    const char *named = arguments->values[KEYS];

    if (named || (named = setting_from_environment("MAYFLY_KEYS")))
        return named;
    SCOPED_FD int state = paths_open_state(".", err);
    return state < 0 || keys_default_path(default_path, err) < 0 ? NULL : default_path;
}

/* Checks the policy, and stores its absolute path. Symlinks are not resolved, so pointing one at a
 * new policy takes effect. */
static int set_policy(json_object *key, const char *path, struct error *err)
{
    SCOPED_POLICY struct policy *policy = policy_load(path, err);
    SCOPED_BUFFER struct buffer absolute = {0};
    char cwd[PATH_MAX] = "";

    if (!policy)
        return -1;
    if (*path != '/' && !getcwd(cwd, sizeof(cwd)))
        return fail_errno(err, "cannot tell where %s is", path);
    if (buffer_printf(&absolute, err, "%s%s%s", cwd, *cwd ? "/" : "", path) < 0)
        return -1;
    json_set_text(key, "policy", absolute.data);
    return 0;
}

static int set_count(json_object *key, const char *member, const char *text, struct error *err)
{
    const unsigned long count = text[strspn(text, "0123456789")] ? 0 : strtoul(text, NULL, 10);

    if (count < 1 || count > INT32_MAX)
        return fail(err, ERROR_BAD_USAGE, "'%s' is not a whole number above 0", text);
    json_set_int(key, member, (int64_t)count);
    return 0;
}

static int set_memory(json_object *key, const char *text, struct error *err)
{
    uint64_t size;

    if (units_parse_size(text, &size, err) < 0)
        return -1;
    json_set_int(key, "max_memory", (int64_t)size);
    return size ? 0 : fail(err, ERROR_BAD_USAGE, "--max-memory must be more than 0");
}

static int set_expiry(json_object *key, const char *text, struct error *err)
{
    int64_t span;

    if (units_parse_duration(text, &span, err) < 0)
        return -1;
    json_set_text(key, "expires", calendar_format(calendar_now() + span).text);
    return span ? 0 : fail(err, ERROR_BAD_USAGE, "--expires must be more than 0");
}

static int fail_name(const char *name, struct error *err)
{
    return fail(err, ERROR_BAD_USAGE,
                "'%s' cannot name a key: use 1 to 64 letters, digits and ._-@", name);
}

static int set_approves(json_object *key, const char *list, struct error *err)
{
    SCOPED_FREE char *copy = strdup(list);
    json_object *names = json_new_array();
    char *rest = copy;

    json_set(key, "approves", names);
    for (const char *name; (name = strsep(&rest, ","));) {
        if (!key_is_name(name) && strcmp(name, "*") != 0)
            return fail_name(name, err);
        json_append_text(names, name);
    }
    return copy ? 0 : fail_memory(err);
}

static int create(const struct action_arguments *arguments, struct error *err)
{
    const char *const *given = arguments->values;
    SCOPED_JSON json_object *key = json_new_object();
    SCOPED_BUFFER struct buffer secret = {0};
    char default_path[PATH_MAX];

    if (!key_is_name(arguments->operands[0]))
        return fail_name(arguments->operands[0], err);
    json_set_text(key, "name", arguments->operands[0]);
    if ((given[POLICY] && set_policy(key, given[POLICY], err) < 0) ||
        (given[MAX_RUNNING] && set_count(key, "max_running", given[MAX_RUNNING], err) < 0) ||
        (given[MAX_MEMORY] && set_memory(key, given[MAX_MEMORY], err) < 0) ||
        (given[MAX_PER_MINUTE] &&
         set_count(key, "max_per_minute", given[MAX_PER_MINUTE], err) < 0) ||
        (given[EXPIRES] && set_expiry(key, given[EXPIRES], err) < 0) ||
        (given[APPROVES] && set_approves(key, given[APPROVES], err) < 0))
        return -1;
    const char *path = find_keys_file(arguments, default_path, err);
    if (!path || keys_add(path, key, &secret, err) < 0)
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

static int list(const struct action_arguments *arguments, struct error *err)
{
    char default_path[PATH_MAX];
    const char *path = find_keys_file(arguments, default_path, err);

    if (!path)
        return -1;
    const bool none_yet = path == default_path && access(path, F_OK) < 0 && errno == ENOENT;
    SCOPED_JSON json_object *keys = none_yet ? json_new_array() : keys_read(path, err);
    if (!keys)
        return -1;
    for (size_t i = 0; i < json_object_array_length(keys); i++) {
        json_object *key = json_object_array_get_idx(keys, i);
        json_object_object_del(key, "sha256");
        if (!arguments->values[JSON])
            print_key(key);
    }
    if (arguments->values[JSON])
        display_json(keys);
    return 0;
}

static int revoke_key(const struct action_arguments *arguments, struct error *err)
{
    char default_path[PATH_MAX];
    const char *path = find_keys_file(arguments, default_path, err);

    return path ? keys_revoke(path, arguments->operands[0], err) : -1;
}

static const char description[] =
    "Clients of 'mayfly serve' need a key. A server that is running takes changes within 2 s.\n";

static const struct action actions[] = {
    {
        .name = "create",
        .summary = "make a key, and print it",
        .operands = "NAME",
        .description = "Makes a key and prints it, once: only its hash is kept.\n",
        .examples =
            "# A key with its own policy and a quota\n"
            "mayfly key create my-agent --policy policy.json --max-running 4 --expires 90d\n",
        .options = {{"keys", "FILE", KEYS_HELP},
                    {"policy", "FILE", "the key's own policy (the server's --policy)"},
                    {"max-running", "N", "its runs and sessions at once, queued ones included"},
                    {"max-memory", "SIZE", "the memory of all of those"},
                    {"max-per-minute", "N", "how many it may start in a minute"},
                    {"expires", "TIME", "how long it lasts, such as 90d"},
                    {"approves", "NAME,...", "the other keys whose calls it may approve, or '*'"}},
        .needs = "a NAME for the key",
        .operands_max = 1,
        .run = create,
    },
    {
        .name = "list",
        .summary = "list the keys",
        .description = "Lists the keys by name, with their policies and quotas.\n",
        .examples = "# See which keys there are\n"
                    "mayfly key list\n",
        .options = {{"keys", "FILE", KEYS_HELP}, {"json", NULL, "print JSON"}},
        .run = list,
    },
    {
        .name = "revoke",
        .summary = "remove a key",
        .operands = "NAME",
        .description = "Removes a key. A server that is running ends that key's runs within 2 s.\n",
        .examples = "# Withdraw a key\n"
                    "mayfly key revoke my-agent\n",
        .options = {{"keys", "FILE", KEYS_HELP}},
        .needs = "the NAME of a key",
        .operands_max = 1,
        .run = revoke_key,
    },
    {0},
};

static int key_main(int argc, char **argv, struct error *err)
{
    return actions_run(actions, description, argc, argv, err);
}

const struct command command_key = {"key", "create, list and revoke the server's API keys",
                                    key_main};
