#include "vmm/review/suggest.h"

#include <string.h>
#include <sys/mman.h>

#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/policy/source.h"
#include "vmm/review/needs.h"
#include "vmm/review/suggest_egress.h"
#include "vmm/review/suggest_text.h"
#include "vmm/sandbox/audit_context.h"
#include "vmm/sandbox/spec.h"

/* A save's size varies from run to run, so it gets twice the room, in these steps. */
#define SAVED_SIZE_STEP (64 * MIB)

static size_t size_of(json_object *set)
{
    return (size_t)json_object_object_length(set);
}

/* Each key has tasks of its own. Otherwise one key could widen another's policy, by using its id.
 */
static int read_needs(struct needs *needs, const struct task_query *query, struct error *err)
{
    SCOPED_BUFFER struct buffer keys = {0};
    struct task_query narrowed = *query;

    if (needs_read(needs, query, err) < 0)
        return -1;
    if (size_of(needs->owners) == 0)
        return fail(err, ERROR_NOT_FOUND,
                    "nothing ran in the task '%s', so there is nothing to grant: 'mayfly audit "
                    "report' shows what it tried",
                    query->task);
    if (size_of(needs->owners) == 1)
        return 0;
    json_object_object_foreach (needs->owners, id, name) {
        if (*id)
            buffer_printf(&keys, "%s%s (%s)", keys.size > 0 ? ", " : "", json_text(name), id);
    }
    if (!json_get_text(needs->owners, ""))
        return fail(err, ERROR_CONFLICT,
                    "several keys have a task '%s', so choose one with --key: %s", query->task,
                    keys.data);
    narrowed.without_key = true;
    needs_free(needs);
    if (needs_read(needs, &narrowed, err) < 0)
        return -1;
    tally_add(&needs->warnings,
              "API keys' tasks of the same id are left out, unless --key names one: %s", keys.data);
    return 0;
}

/* Sets *base to the policy that the task ran under, or leaves it NULL if there was none. It is
 * `given`, or else *loaded. */
static int find_base(struct needs *needs, const struct policy *given, struct policy **loaded,
                     const struct policy **base, struct error *err)
{
    const char *path = NULL;
    bool is_one_file = true;

    json_object_object_foreach (needs->policies, hash, each) {
        (void)hash;
        is_one_file &= !path || !strcmp(path, json_text(each));
        path = json_text(each);
    }
    if (!path)
        return 0;
    if (!is_one_file && !given)
        return fail(err, ERROR_CONFLICT,
                    "the task ran under several policies: name the one that "
                    "has its tools and rules, with --policy");
    *loaded = is_one_file ? policy_load(path, err) : NULL;
    if (!*loaded && !given)
        return fail_within(err, "the task's tools and rules are in its policy, so name a copy of "
                                "that with --policy");
    *base = *loaded && (!given || json_get_text(needs->policies, (*loaded)->hash.hex)) ? *loaded
                                                                                       : given;
    if (size_of(needs->policies) > 1 || !json_get_text(needs->policies, (*base)->hash.hex))
        tally_add(&needs->warnings,
                  "tools, secrets and restrictions are as %s has them now, which is not the policy "
                  "that every call ran under",
                  (*base)->path);
    return 0;
}

static json_object *list_of(json_object *set)
{
    json_object *list = json_new_array();

    json_object_object_foreach (set, member, unused) {
        (void)unused;
        json_append_text(list, member);
    }
    return list;
}

/* What is unlimited is left out, which only cpu_time can be. */
static json_object *describe_limits(struct limits limits)
{
    for (enum limit limit = 0; limit < LIMIT_COUNT; limit++)
        limits.of[limit] = limits.of[limit] == UNLIMITED ? LIMIT_UNSET : limits.of[limit];
    json_object *source = audit_context_describe_limits(&limits);
    policy_source_set_count(source, "cpus", limits.of[LIMIT_OF_CPUS]);
    return source;
}

static bool matches_a_file(const struct names *pattern, const char *path)
{
    return names_find_file(pattern, path, false) >= 0 || names_find_file(pattern, path, true) >= 0;
}

static bool matches_an_output(const struct names *pattern, const char *path)
{
    return names_find_path(pattern, path) >= 0;
}

/* The tool's own patterns that the calls used. `folders` are those that end in a slash. */
static json_object *keep_used(const struct names *patterns, const char *const *folders,
                              json_object *used,
                              bool (*matches)(const struct names *, const char *))
{
    json_object *kept = json_new_array();

    for (size_t i = 0; used && i < patterns->count; i++) {
        bool is_used = false;
        json_object_object_foreach (used, path, unused) {
            (void)unused;
            is_used = is_used || matches(&(struct names){&patterns->items[i], 1}, path);
        }
        SCOPED_FREE char *pattern = text_format(
            "%s%s", patterns->items[i], text_list_has(folders, patterns->items[i]) ? "/" : "");
        if (is_used)
            json_append_text(kept, pattern);
    }
    return kept;
}

static int add_tools(json_object *document, const struct needs *needs, const struct policy *base,
                     struct error *err)
{
    SCOPED_JSON json_object *tools = json_new_object();

    json_object_object_foreach (needs->tools, name, used) {
        const struct tool *tool = base ? policy_tool(base, name) : NULL;
        if (!tool)
            return fail(err, ERROR_BAD_POLICY, "the task called the tool '%s', which %s lacks",
                        name, base ? base->path : "its policy");
        json_object *source = policy_source_of_tool(tool);
        json_set(tools, name, source);
        policy_source_set_part(
            source, "accepts",
            keep_used(&tool->accepts, NULL, spec_part(used, "files"), matches_a_file));
        policy_source_set_part(source, "returns",
                               keep_used(&tool->returns, tool->returned_folders.items,
                                         spec_part(used, "returns"), matches_an_output));
        json_set(source, "limits", describe_limits(needs_parse_limits(spec_part(used, "limits"))));
    }
    policy_source_set_part(document, "tools", TAKE(tools));
    return 0;
}

static json_object *describe_ports(struct needs *needs, const struct policy *base)
{
    json_object *ports = json_new_object();
    json_object *allow = json_new_array();

    json_object_object_foreach (needs->ports, number, unused) {
        (void)unused;
        json_append(allow, json_object_new_int64(strtoll(number, NULL, 10)));
    }
    policy_source_set_part(ports, "allow", allow);
    if (needs->has_public_port)
        json_set_flag(ports, "public", true);
    else if (needs->has_served_port && base && base->ports.is_public)
        tally_add(&needs->warnings, "sessions.ports.public is not granted, since the log does not "
                                    "say whether a client came without a token");
    return ports;
}

static json_object *describe_snapshots(const struct needs *needs, const struct policy *base)
{
    json_object *source = json_new_object();
    struct snapshot_limits limits = {needs->saves,
                                     roundup(MAX(2 * needs->saved_size, 1), SAVED_SIZE_STEP), 0};

    if (base && base->snapshots.max)
        limits = (struct snapshot_limits){MIN(limits.max, base->snapshots.max),
                                          MIN(limits.max_size, base->snapshots.max_size),
                                          base->snapshots.lifetime};
    policy_source_set_count(source, "max", limits.max);
    policy_source_set_size(source, "max_size", limits.max_size);
    policy_source_set_time(source, "lifetime", limits.lifetime);
    return source;
}

static void add_sessions(json_object *document, struct needs *needs, const struct policy *base)
{
    if (needs->sessions_max == 0 && size_of(needs->ports) == 0)
        return;
    json_object *sessions = json_new_object();
    json_set(document, "sessions", sessions);
    json_set_int(sessions, "max", (int64_t)needs->sessions_max);
    policy_source_set_time(sessions, "lifetime", needs->lifetime);
    policy_source_set_part(sessions, "ports", describe_ports(needs, base));
    if (needs->saves > 0)
        json_set(sessions, "snapshots", describe_snapshots(needs, base));
    if (!base || needs->sessions_max == 0)
        return;
    policy_source_set_time(sessions, "idle", base->session_idle);
    json_object *templates = json_new_object();
    policy_source_set_count(templates, "max", base->templates.max);
    policy_source_set_size(templates, "max_size", base->templates.max_size);
    policy_source_set_time(templates, "timeout", base->templates.timeout);
    policy_source_set_part(sessions, "templates", templates);
}

static void add_volumes(json_object *document, const struct needs *needs)
{
    uint64_t size = 0;

    if (size_of(needs->volumes) == 0)
        return;
    json_object *source = json_new_object();
    json_object *lists[] = {json_new_array(), json_new_array()};
    json_object_object_foreach (needs->volumes, name, volume) {
        json_append_text(lists[json_get_flag(volume, "writes")], name);
        size += (uint64_t)spec_number(volume, "size");
    }
    policy_source_set_count(source, "max", size_of(needs->volumes));
    policy_source_set_size(source, "max_size", MAX(size, MIB));
    policy_source_set_part(source, "allow", lists[true]);
    policy_source_set_part(source, "read_only", lists[false]);
    json_set(document, "volumes", source);
}

static void add_webhooks(json_object *document, struct needs *needs, const struct policy *base)
{
    json_object *list = json_new_array();
    struct endpoint endpoint;

    json_object_object_foreach (needs->webhooks, target, unused) {
        const struct webhook_rule *rule =
            base && endpoint_parse(target, strlen(target), 0, &endpoint)
                ? policy_find_webhook(base, &endpoint, NULL)
                : NULL;
        (void)unused;
        if (rule)
            json_append(list, policy_source_of_webhook(rule, &endpoint));
        else
            tally_add(&needs->warnings,
                      "not granted, since the policy no longer has it: the webhook %s", target);
    }
    policy_source_set_part(document, "webhooks", list);
}

static int compose(json_object *document, struct needs *needs, const struct policy *base,
                   struct error *err)
{
    uint64_t *max_output = &needs->limits.of[LIMIT_OF_MAX_OUTPUT];

    /* A session's commands get this unless they ask for more, and only then are they recorded. */
    if (needs->sessions_max > 0)
        *max_output = MAX(*max_output, base ? policy_default(base, NULL, LIMIT_OF_MAX_OUTPUT)
                                            : DEFAULT_MAX_OUTPUT);
    json_set_int(document, "version", POLICY_VERSION);
    json_set(document, "engines", list_of(needs->engines));
    json_set(document, "images", list_of(needs->images));
    json_object_object_foreach (needs->flags, flag, unused) {
        (void)unused;
        json_set_flag(document, flag, true);
    }
    policy_source_set_part(document, "limits", describe_limits(needs->limits));
    policy_source_set_part(document, "commands", list_of(needs->commands));
    policy_source_set_part(document, "inputs", list_of(needs->inputs));
    policy_source_set_part(document, "outputs", list_of(needs->outputs));
    if (add_tools(document, needs, base, err) < 0 || suggest_egress(document, needs, base, err) < 0)
        return -1;
    add_sessions(document, needs, base);
    add_volumes(document, needs);
    add_webhooks(document, needs, base);
    if (base)
        policy_source_add_settings(document, base);
    if (base && base->approvals.hook.count > 0)
        tally_add(&needs->warnings, "the approval hook runs in the policy's folder, which was %s",
                  base->approvals.hook_folder);
    return 0;
}

/* The policy may have changed so that it no longer fits the task, as when a tool has a new image.
 */
static int check_that_it_loads(const struct buffer *text, struct error *err)
{
    SCOPED_FD int fd = memfd_create("policy", MFD_CLOEXEC);

    if (fd < 0 || fd_write_all(fd, text->data, text->size) < 0)
        return fail_errno(err, "cannot check the suggested policy");
    SCOPED_POLICY struct policy *policy = policy_load(fd_path(fd).text, err);
    return policy ? 0 : fail_within(err, "the policy for this task would not load");
}

int suggest_policy(const struct task_query *query, const struct policy *given, struct buffer *text,
                   struct buffer *warnings, struct error *err)
{
    SCOPED(needs_free) struct needs needs = {0};
    SCOPED_POLICY struct policy *loaded = NULL;
    SCOPED_JSON json_object *document = json_new_object();
    const struct policy *base = NULL;

    if (read_needs(&needs, query, err) < 0 || find_base(&needs, given, &loaded, &base, err) < 0 ||
        compose(document, &needs, base, err) < 0)
        return -1;
    suggest_text_write(text, query->task, &needs, document);
    suggest_text_list(warnings, "", &needs.warnings);
    return check_that_it_loads(text, err);
}
