#include "vmm/review/needs.h"

#include <inttypes.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/image/reference.h"
#include "vmm/policy/ports.h"
#include "vmm/policy/volume_rules.h"
#include "vmm/review/wording.h"
#include "vmm/sandbox/audit_context.h"
#include "vmm/sandbox/spec.h"

#define MINUTE (60 * SECOND)
/* The log writes this for a byte that is not UTF-8, so the real text is not known. */
#define REPLACEMENT_CHARACTER "\xef\xbf\xbd"

static bool has_member(json_object *set, const char *key)
{
    return json_object_object_get_ex(set, key, NULL);
}

static void add_to_set(struct needs *needs, json_object *set, const char *key)
{
    needs->count += !has_member(set, key);
    json_set(set, key, NULL);
}

static json_object *part_of(json_object *object, const char *key)
{
    if (!spec_part(object, key))
        json_set(object, key, json_new_object());
    return spec_part(object, key);
}

struct limits needs_parse_limits(json_object *limits)
{
    struct limits parsed = {0};
    struct error ignored;

    for (enum limit limit = 0; limit < LIMIT_COUNT; limit++) {
        const char *text = record_text(limits, limit_kinds[limit].name);
        int64_t time;
        uint64_t size;

        if (!strcmp(text, "none"))
            parsed.of[limit] = UNLIMITED;
        else if (limit_kinds[limit].unit == LIMIT_IN_TIME)
            parsed.of[limit] = units_parse_duration(text, &time, &ignored) < 0 ? 0 : (uint64_t)time;
        else
            parsed.of[limit] = units_parse_size(text, &size, &ignored) < 0 ? 0 : size;
    }
    return parsed;
}

static void raise_limits(struct limits *limits, const struct limits *used)
{
    for (enum limit limit = 0; limit < LIMIT_COUNT; limit++)
        limits->of[limit] = MAX(limits->of[limit], used->of[limit]);
}

static uint64_t parse_duration(const char *text)
{
    struct error ignored;
    int64_t time;

    return units_parse_duration(text, &time, &ignored) < 0 ? 0 : (uint64_t)time;
}

/* Adds a name that the policy would match exactly. One that it would read as a pattern cannot be
 * written without granting more. */
static void add_exact(struct needs *needs, json_object *set, const char *kind, const char *name,
                      bool is_exact)
{
    if (is_exact && *name && !strstr(name, REPLACEMENT_CHARACTER))
        add_to_set(needs, set, name);
    else
        tally_add(&needs->warnings, "not granted, since a policy cannot name it exactly: the %s %s",
                  kind, name);
}

static void add_command(struct needs *needs, const char *program)
{
    add_exact(needs, needs->commands, "command", program, strcmp(program, "*") != 0);
}

static void add_image(struct needs *needs, const char *name)
{
    struct image_reference reference;
    struct error ignored;

    add_exact(needs, needs->images, "image", name,
              !strpbrk(name, "*?") && image_reference_parse(&reference, name, &ignored) == 0);
}

static void add_port(struct needs *needs, int64_t port)
{
    SCOPED_FREE char *number = text_format("%" PRId64, port);

    add_to_set(needs, needs->ports, number);
}

static void add_published(struct needs *needs, const char *text)
{
    struct publish publish;
    struct error ignored;

    if (publish_parse(text, &publish, &ignored) < 0)
        return;
    add_port(needs, publish.guest_port);
    needs->has_public_port |= !publish_is_local(&publish);
}

/* `tool` is its entry in needs->tools, or NULL. A command is taken from "start" instead, since an
 * image's own is not known until the image has been pulled. */
static void add_grant(struct needs *needs, json_object *grant, json_object *tool)
{
    static const char *const flags[] = {"pull", "build", "allow_weak_jail", NULL};
    const char *kind = record_text(grant, "kind");
    const char *target = record_text(grant, "target");
    const char *rule = record_text(grant, "rule");

    if (text_list_has(flags, rule))
        add_to_set(needs, needs->flags, rule);
    else if (!strcmp(kind, "engine"))
        add_to_set(needs, needs->engines, target);
    else if (!strcmp(kind, "image"))
        add_image(needs, target);
    else if (!strcmp(kind, "input") || !strcmp(kind, "output"))
        add_exact(needs, *kind == 'i' ? needs->inputs : needs->outputs, kind, target,
                  *target == '/');
    else if (!strcmp(kind, "port"))
        add_published(needs, target);
    else if (!strcmp(kind, "webhook"))
        add_to_set(needs, needs->webhooks, target);
    if (tool && (!strcmp(kind, "input") || !strcmp(kind, "file") || !strcmp(kind, "folder")))
        add_to_set(needs, part_of(tool, *kind == 'f' && *target == '/' ? "returns" : "files"),
                   target);
}

/* Egress comes last among the grants, and is known from its own events. So a list that was cut
 * there is whole enough. */
static int add_grants(struct needs *needs, json_object *decision, json_object *tool,
                      struct error *err)
{
    json_object *grants = record_list(decision, "grants");
    bool is_whole = grants && !spec_part(spec_part(decision, "cut"), "grants");

    for (size_t i = 0; i < json_length(grants); i++)
        is_whole |= record_is(record_item(grants, i), "kind", "egress");
    if (!is_whole)
        return fail(err, ERROR_AUDIT_ERROR, "the log does not say all that the call %s needed, %s",
                    record_text(decision, "id"),
                    grants
                        ? "since it named too many paths: name their folder instead"
                        : "as when an earlier release ran it with no policy: run the task again");
    for (size_t i = 0; i < json_length(grants); i++)
        add_grant(needs, record_item(grants, i), tool);
    if (json_get_text(decision, "policy_sha256"))
        json_set_text(needs->policies, record_text(decision, "policy_sha256"),
                      record_text(decision, "policy"));
    return 0;
}

static json_object *new_egress_need(const struct task_call *call)
{
    json_object *need = json_new_object();

    json_set_text(need, "tool", json_get_text(call->request, "tool"));
    json_set_flag(need, "has_policy", json_get_text(call->decision, "policy"));
    return need;
}

/* Takes `need`. */
static void add_egress_need(struct needs *needs, json_object *need)
{
    SCOPED_FREE char *key = text_copy(json_format(need, false, NULL));

    needs->count += !has_member(needs->egress, key);
    json_set(needs->egress, key, need);
}

/* A request that names a host is denied unless a rule has it, even if it is never reached. */
static void add_wanted(struct needs *needs, const struct task_call *call, json_object *record,
                       const char *member, const char *as)
{
    json_object *hosts = record_list(record, member);
    const bool is_cut = spec_part(spec_part(record, "cut"), member);

    if (is_cut)
        tally_add(&needs->warnings, "the log lacks some of the hosts that the call %s asked for",
                  call->id);
    for (size_t i = 0; i + is_cut < json_length(hosts); i++) {
        json_object *need = new_egress_need(call);
        json_set_text(need, as, json_text(record_item(hosts, i)));
        add_egress_need(needs, need);
    }
}

static void add_egress(struct needs *needs, const struct task_event *event)
{
    json_object *record = event->record;

    if (!record_is(record, "verdict", "allow"))
        return;
    if (spec_part(record, "cut")) {
        SCOPED_FREE char *request = wording_of_egress(record);
        tally_add(&needs->warnings, "not granted, since the log has only the start of its path: %s",
                  request);
        return;
    }
    json_object *need = new_egress_need(event->call);
    json_set_text(need, "target", record_text(record, "target"));
    json_set_text(need, "rule", record_text(record, "rule"));
    if (json_get_text(record, "path")) {
        json_set_text(need, "method", record_text(record, "method"));
        json_set_text(need, "path", record_text(record, "path"));
        json_set_text(need, "secret", json_get_text(record, "secret"));
    } else {
        json_set_flag(need, "moved",
                      spec_number(record, "sent") || spec_number(record, "received"));
        json_set_flag(need, "unended", !json_get(record, "sent", json_type_int));
    }
    add_egress_need(needs, need);
}

static void add_volume(struct needs *needs, json_object *about, bool writes)
{
    const char *name = record_text(about, "name");
    struct error ignored;

    /* A name that passes has no wildcard. */
    if (volume_check_name(name, &ignored) < 0)
        return;
    needs->count += !has_member(needs->volumes, name);
    json_object *volume = part_of(needs->volumes, name);
    json_set_flag(volume, "writes", writes || json_get_flag(volume, "writes"));
    json_set_int(volume, "size", MAX(spec_number(volume, "size"), spec_number(about, "size")));
}

static void add_volume_action(struct needs *needs, json_object *record)
{
    static const char *const writing[] = {"create", "remove", "import", NULL};

    if (!json_get_text(record, "error"))
        add_volume(needs, record, text_list_has(writing, record_text(record, "action")));
}

/* Under a policy, a session's decision gives the longest that it could last as its timeout. */
static uint64_t cap_lifetime(const struct task_call *call, uint64_t lifetime)
{
    const uint64_t granted =
        parse_duration(record_text(spec_part(call->decision, "limits"), "timeout"));

    if (!json_get_text(call->decision, "policy"))
        return lifetime;
    return lifetime ? MIN(lifetime, granted) : granted;
}

static void open_session(struct needs *needs, const struct task_call *call)
{
    const uint64_t asked = parse_duration(record_text(call->request, "lifetime"));

    json_set_flag(needs->open_sessions, call->id, false);
    needs->sessions_max =
        MAX(needs->sessions_max, (uint64_t)json_object_object_length(needs->open_sessions));
    needs->lifetime = MAX(needs->lifetime, cap_lifetime(call, asked));
}

/* A client can extend a session, which shows only in how long it lasted. One that was paused for
 * being idle still counts as open. */
static void close_session(struct needs *needs, const struct task_event *event)
{
    const struct task_call *call = event->call;
    const uint64_t asked = parse_duration(record_text(call->request, "lifetime"));
    int64_t began;
    int64_t ended;

    if (!json_get_flag(needs->open_sessions, call->id))
        json_object_object_del(needs->open_sessions, call->id);
    if (!call->has_started || !calendar_parse(record_text(call->request, "time"), &began) ||
        !calendar_parse(record_text(event->record, "time"), &ended) ||
        ended - began <= (int64_t)asked + MINUTE / 2)
        return;
    needs->lifetime =
        MAX(needs->lifetime, cap_lifetime(call, (uint64_t)roundup(ended - began, MINUTE)));
}

static void add_limits(struct needs *needs, const struct task_call *call, json_object *tool)
{
    struct limits used = needs_parse_limits(spec_part(call->decision, "limits"));
    uint64_t *timeout = &used.of[LIMIT_OF_TIMEOUT];

    if (json_get_flag(call->request, "session") || json_get_flag(call->request, "volume_helper"))
        *timeout = parse_duration(record_text(spec_part(call->request, "limits"), "timeout"));
    if (json_get_flag(call->request, "volume_helper"))
        *timeout = used.of[LIMIT_OF_CPU_TIME] = LIMIT_UNSET;
    if (*timeout == UNLIMITED) {
        tally_add(&needs->warnings, "a command had no timeout, and under a policy it needs one");
        *timeout = DEFAULT_TIMEOUT;
    }
    raise_limits(&needs->limits, &used);
    if (!tool)
        return;
    const struct limits before = needs_parse_limits(spec_part(tool, "limits"));
    raise_limits(&used, &before);
    json_set(tool, "limits", audit_context_describe_limits(&used));
}

static int add_call(struct needs *needs, const struct task_call *call, json_object *decision,
                    struct error *err)
{
    json_object *caller = spec_part(call->request, "caller");
    const char *name = json_get_text(call->request, "tool");

    json_set_text(needs->owners, record_text(caller, "key_id"), record_text(caller, "key"));
    return add_grants(needs, decision, name ? part_of(needs->tools, name) : NULL, err);
}

static int add_start(struct needs *needs, const struct task_event *event, struct error *err)
{
    const struct task_call *call = event->call;
    json_object *request = call->request;
    json_object *volumes = record_list(event->record, "volumes");

    if (add_call(needs, call, call->decision, err) < 0)
        return -1;
    add_limits(needs, call, spec_part(needs->tools, record_text(request, "tool")));
    add_wanted(needs, call, request, "secrets", "secret_wanted");
    add_wanted(needs, call, request, "allow", "wanted");
    for (size_t i = 0; i < json_length(volumes); i++)
        add_volume(needs, record_item(volumes, i),
                   !json_get_flag(record_item(volumes, i), "read_only"));
    if (json_get_flag(request, "session"))
        open_session(needs, call);
    else if (!json_get_text(request, "tool") && !json_get_flag(request, "volume_helper"))
        add_command(needs, json_text(record_item(record_list(event->record, "command"), 0)) ?: "");
    return 0;
}

/* mayfly's own steps of a build have no VM, and so no "start". */
static bool is_build_step(json_object *decision)
{
    json_object *grants = record_list(decision, "grants");
    bool builds = false;

    for (size_t i = 0; i < json_length(grants); i++) {
        if (record_is(record_item(grants, i), "kind", "command"))
            return false;
        builds |= record_is(record_item(grants, i), "rule", "build");
    }
    return builds;
}

static int add_decision(struct needs *needs, const struct task_event *event, struct error *err)
{
    const struct task_call *call = event->call;
    json_object *record = event->record;

    if (!record_is(record, "verdict", "allow") || json_get_flag(call->request, "dry_run"))
        return 0;
    if (call->request && !call->has_started)
        return is_build_step(record) ? add_call(needs, call, record, err) : 0;
    /* A copy or a command in a session. Of the limits, the policy checks only this one there. */
    const struct limits used = needs_parse_limits(spec_part(record, "limits"));
    uint64_t *max_output = &needs->limits.of[LIMIT_OF_MAX_OUTPUT];
    *max_output = MAX(*max_output, used.of[LIMIT_OF_MAX_OUTPUT]);
    return add_grants(needs, record, NULL, err);
}

static int add_snapshot(struct needs *needs, const struct task_event *event, struct error *err)
{
    const char *purpose = record_text(event->record, "purpose");

    if (json_get_text(event->record, "error") || !strcmp(purpose, "export"))
        return 0;
    if (!strcmp(purpose, "idle")) {
        json_set_flag(needs->open_sessions, event->call->id, true);
        return 0;
    }
    needs->saves++;
    needs->saved_size += (uint64_t)spec_number(event->record, "size");
    /* An import is admitted as a session, but never starts. */
    return !strcmp(purpose, "import") ? add_start(needs, event, err) : 0;
}

static int add_event(struct needs *needs, const struct task_event *event, struct error *err)
{
    static const char *const of_admitted[] = {"start",   "approval", "egress",
                                              "command", "port",     NULL};
    const char *name = event->name;
    json_object *record = event->record;

    if (text_list_has(of_admitted, name) && !(event->call->request && event->call->decision))
        return fail(err, ERROR_AUDIT_ERROR,
                    "the log lacks the beginning of the call %s, which may have expired: run the "
                    "task again under a new id",
                    event->call->id);
    if (!strcmp(name, "start"))
        return add_start(needs, event, err);
    if (!strcmp(name, "decision"))
        return add_decision(needs, event, err);
    if (!strcmp(name, "snapshot"))
        return add_snapshot(needs, event, err);
    if (!strcmp(name, "egress")) {
        add_egress(needs, event);
    } else if (!strcmp(name, "allow")) {
        add_wanted(needs, event->call, record, "allow", "wanted");
    } else if (!strcmp(name, "volume")) {
        add_volume_action(needs, record);
    } else if (!strcmp(name, "port") && record_is(record, "verdict", "allow")) {
        add_port(needs, spec_number(record, "port"));
        needs->has_served_port |= !record_list(event->call->request, "publish");
    } else if (!strcmp(name, "result") && json_get_flag(event->call->request, "session")) {
        close_session(needs, event);
    } else if (!strcmp(name, "discard")) {
        json_object_object_del(needs->open_sessions, event->call->id);
    } else if (!strcmp(name, "end") && event->call->has_started && !event->call->has_result) {
        tally_add(&needs->warnings, "the call %s has not ended, and may yet need more",
                  event->call->id);
    }
    return 0;
}

static int visit(void *context, const struct task_event *event, struct error *err)
{
    struct needs *needs = context;

    if (event->follows_break)
        return 0;
    SCOPED_FREE char *denial = wording_of_denial(event);
    if (denial)
        tally_add(strcmp(event->name, "egress") ? &needs->denials : &needs->egress_denials, "%s",
                  denial);
    if (add_event(needs, event, err) < 0)
        return -1;
    if (needs->count <= NEEDS_MAX)
        return 0;
    return fail(err, ERROR_TOO_LARGE,
                "the task used over %d different requests, hosts and paths, which is too many to "
                "list: write its rules with patterns",
                NEEDS_MAX);
}

/* The members that are JSON objects. */
#define OBJECTS_OF(needs)                                                                          \
    {                                                                                              \
        &(needs)->owners, &(needs)->policies, &(needs)->engines, &(needs)->images,                 \
            &(needs)->commands, &(needs)->inputs, &(needs)->outputs, &(needs)->ports,              \
            &(needs)->webhooks, &(needs)->flags, &(needs)->volumes, &(needs)->tools,               \
            &(needs)->egress, &(needs)->open_sessions                                              \
    }

int needs_read(struct needs *needs, const struct task_query *query, struct error *err)
{
    json_object **const objects[] = OBJECTS_OF(needs);

    *needs = (struct needs){0};
    for (size_t i = 0; i < ARRAY_LEN(objects); i++)
        *objects[i] = json_new_object();
    if (task_log_read(query, visit, needs, &needs->chain, err) < 0)
        return -1;
    *err = needs->chain.fault;
    if (err->code)
        return fail_within(err, "no policy can be suggested from a log that fails its check");
    if (needs->chain.found.first > 1)
        tally_add(&needs->warnings, "the log's earliest records have expired, and any call among "
                                    "them is not covered");
    if (needs->chain.found.unsynced > 0 || needs->chain.torn_lines > 0)
        tally_add(&needs->warnings, "the log lost records in a crash, and they are not covered");
    return 0;
}

void needs_free(struct needs *needs)
{
    json_object **const objects[] = OBJECTS_OF(needs);

    for (size_t i = 0; i < ARRAY_LEN(objects); i++)
        json_release(objects[i]);
    tally_free(&needs->denials);
    tally_free(&needs->egress_denials);
    tally_free(&needs->warnings);
}
