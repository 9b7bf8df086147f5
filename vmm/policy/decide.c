#include "vmm/policy/decide.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/pathname.h"
#include "vmm/egress/plan.h"
#include "vmm/image/image.h"
#include "vmm/image/reference.h"
#include "vmm/policy/ports.h"
#include "vmm/policy/sequence.h"
#include "vmm/policy/volume_rules.h"

struct evaluation {
    const struct policy *policy;
    const struct policy_request *request;
    const struct tool *tool;
    const char *call; /* the tool's name, or POLICY_RUN */
    struct decision *decision;
};

struct rule_name {
    char text[sizeof(((struct decision *)NULL)->rule)];
};

PRINTF_LIKE(1, 2) static struct rule_name rule_name(const char *format, ...)
{
    struct rule_name name;
    va_list args;

    va_start(args, format);
    vsnprintf(name.text, sizeof(name.text), format, args);
    va_end(args);
    return name;
}

static json_object *describe(const char *kind, const char *target, const char *rule)
{
    json_object *entry = json_new_object();

    json_set_text(entry, "kind", kind);
    json_set_text(entry, "target", target);
    json_set_text(entry, "rule", rule);
    return entry;
}

bool decision_deny(struct decision *decision, const char *kind, const char *target,
                   const char *rule, const char *format, ...)
{
    char reason[ERROR_MESSAGE_MAX];
    va_list args;

    va_start(args, format);
    vsnprintf(reason, sizeof(reason), format, args);
    va_end(args);
    decision->verdict = VERDICT_DENY;
    error_set(&decision->reason, ERROR_DENIED, "%s", reason);
    json_release(&decision->denial);
    decision->denial = describe(kind, target, rule);
    json_set_text(decision->denial, "reason", decision->reason.message);
    snprintf(decision->rule, sizeof(decision->rule), "%s", json_get_text(decision->denial, "rule"));
    return false;
}

static bool grant(const struct evaluation *evaluation, const char *kind, const char *target,
                  const char *rule)
{
    json_append(evaluation->decision->grants, describe(kind, target, rule));
    return true;
}

/* Grants by entry `index` of the list called `key`, or denies if it is -1. */
static bool decide_by_entry(const struct evaluation *evaluation, const char *kind,
                            const char *target, const char *key, ssize_t index)
{
    if (index >= 0)
        return grant(evaluation, kind, target, rule_name("%s[%zd]", key, index).text);
    return decision_deny(evaluation->decision, kind, target, key,
                         "no entry in the policy's \"%s\" allows the %s '%.600s'", key, kind,
                         target);
}

static bool check_session(const struct evaluation *evaluation)
{
    const uint64_t max = evaluation->policy->sessions_max;
    struct decision *decision = evaluation->decision;

    if (max == 0)
        return decision_deny(decision, "session", "session", "sessions",
                             "a session needs \"sessions\" in the policy");
    if (evaluation->request->open_sessions >= max)
        return decision_deny(decision, "sessions", "session", "sessions.max",
                             "the policy's sessions.max of %" PRIu64 " are open already", max);
    if (evaluation->request->lifetime > evaluation->policy->session_lifetime)
        return decision_deny(
            decision, "limit", "lifetime", "sessions.lifetime",
            "the lifetime is over the policy's sessions.lifetime of %s",
            limit_format(LIMIT_OF_TIMEOUT, evaluation->policy->session_lifetime).text);
    snprintf(decision->rule, sizeof(decision->rule), "sessions");
    return grant(evaluation, "session", "session", "sessions");
}

static bool check_call(const struct evaluation *evaluation)
{
    const char *program = evaluation->request->program;
    struct decision *decision = evaluation->decision;

    if (evaluation->request->session)
        return check_session(evaluation);
    if (evaluation->request->is_volume_helper) {
        snprintf(decision->rule, sizeof(decision->rule), "volumes");
        return true;
    }
    if (evaluation->request->is_build_step) {
        snprintf(decision->rule, sizeof(decision->rule), "build");
        return true;
    }
    if (!evaluation->request->tool) {
        ssize_t index = names_find(&evaluation->policy->commands, program);
        snprintf(decision->rule, sizeof(decision->rule), "commands[%zd]", index);
        return decide_by_entry(evaluation, "command", program, "commands", index);
    }
    if (!evaluation->tool)
        return decide_by_entry(evaluation, "tool", evaluation->call, "tools", -1);
    snprintf(decision->rule, sizeof(decision->rule), "tools.%s", evaluation->call);
    return grant(evaluation, "tool", evaluation->call, decision->rule);
}

static bool decide_by_flag(const struct evaluation *evaluation, const char *kind,
                           const char *target, const char *key, bool flag, const char *need)
{
    if (flag)
        return grant(evaluation, kind, target, key);
    return decision_deny(evaluation->decision, kind, target, key,
                         "'%.600s' %s, which needs \"%s\": true in the policy", target, need, key);
}

static bool check_machine(const struct evaluation *evaluation)
{
    const struct policy *policy = evaluation->policy;
    const struct policy_request *request = evaluation->request;
    const char *image = evaluation->tool ? evaluation->tool->image : request->image;

    if (!image)
        image = IMAGE_DEFAULT;
    return (!request->engine || decide_by_entry(evaluation, "engine", request->engine, "engines",
                                                names_find(&policy->engines, request->engine))) &&
           (request->is_volume_helper || request->is_own_image ||
            decide_by_entry(evaluation, "image", image, "images",
                            policy_find_image(policy, image))) &&
           (!request->needs_pull || decide_by_flag(evaluation, "image", image, "pull", policy->pull,
                                                   "is not here and would have to be pulled")) &&
           (!request->builds || decide_by_flag(evaluation, "image", image, "build", policy->build,
                                               "would be the base of a new image")) &&
           (!request->weak_jail || !request->engine ||
            decide_by_flag(evaluation, "engine", request->engine, "allow_weak_jail",
                           policy->weak_jail, "was asked to accept a weak jail"));
}

static bool check_built(const struct evaluation *evaluation)
{
    const char *name = evaluation->request->built_name;
    struct image_reference built;
    struct image_reference used;
    struct error ignored;

    if (!name || image_reference_parse(&built, name, &ignored) < 0)
        return true;
    for (const struct tool *tool = evaluation->policy->tools; tool; tool = tool->next) {
        struct rule_name rule = rule_name("tools.%s.image", tool->name);
        if (image_reference_parse(&used, tool->image ? tool->image : IMAGE_DEFAULT, &ignored) ==
                0 &&
            !strcmp(used.name, built.name))
            return decision_deny(evaluation->decision, "image", name, rule.text,
                                 "the image '%.600s' is %s, so no build may replace it", name,
                                 rule.text);
    }
    return true;
}

static bool check_limit(const struct evaluation *evaluation, enum limit limit)
{
    const char *name = limit_kinds[limit].name;
    uint64_t asked = evaluation->request->limits.of[limit];
    uint64_t own = evaluation->tool ? evaluation->tool->limits.of[limit] : LIMIT_UNSET;
    uint64_t ceiling = policy_ceiling(evaluation->policy, evaluation->tool, limit);
    bool by_default = own != ceiling && evaluation->policy->limits.of[limit] == LIMIT_UNSET;
    struct rule_name rule = own == ceiling ? rule_name("tools.%s.limits.%s", evaluation->call, name)
                                           : rule_name("limits.%s", name);

    if (asked > ceiling)
        return decision_deny(
            evaluation->decision, "limit", name, rule.text, "%s %s is above %s, %s %s", name,
            limit_format(limit, asked).text, limit_format(limit, ceiling).text,
            by_default ? "the ceiling of a policy that lacks" : "the policy's", rule.text);
    if (asked == LIMIT_UNSET)
        asked = policy_default(evaluation->policy, evaluation->tool, limit);
    evaluation->decision->limits.of[limit] = asked;
    return true;
}

static bool overlap(const char *a, const char *b)
{
    return b && (pathname_is_within(a, b) || pathname_is_within(b, a));
}

/* Returns the index of the folder that grants `host`, or -1. Granting a parent of the state folder
 * does not grant the state folder: *protected is then set to it. A folder inside the state folder
 * counts, since the policy names it on purpose. */
static ssize_t find_folder(const struct evaluation *evaluation, const struct names *folders,
                           const char *host, const char **protected)
{
    const char *state = evaluation->request->state_folder;

    for (size_t i = 0; i < folders->count; i++) {
        if (!pathname_is_within(host, folders->items[i]))
            continue;
        if (!overlap(host, state) || pathname_is_within(folders->items[i], state))
            return (ssize_t)i;
        *protected = state;
    }
    return -1;
}

/* Returns the audit log, its key or a file beside the log (LOG.*), if `host` overlaps one. */
static const char *find_audit_file(const char *host, const char *log, const char *key)
{
    if (overlap(host, key))
        return key;
    if (overlap(host, log))
        return log;
    return log && !strncmp(host, log, strlen(log)) && host[strlen(log)] == '.' ? host : NULL;
}

/* Returns a protected file that the copy would expose or could replace, or NULL. No folder grant
 * covers these files. */
static const char *find_own_file(const struct evaluation *evaluation, const char *host,
                                 bool writing)
{
    const struct names *own = &evaluation->policy->own_files;
    const char *audit =
        find_audit_file(host, evaluation->request->audit_log, evaluation->request->audit_key);

    /* An option may have chosen another log for this call. The policy's stays protected. */
    if (!audit)
        audit = find_audit_file(host, evaluation->policy->audit.file,
                                evaluation->policy->audit.key_file);
    if (audit)
        return audit;
    for (const struct secret *secret = evaluation->policy->secrets; secret; secret = secret->next) {
        if (overlap(host, secret->from_file))
            return secret->from_file;
    }
    for (size_t i = 0; writing && i < own->count; i++) {
        if (overlap(host, own->items[i]))
            return own->items[i];
    }
    return NULL;
}

static bool check_host_path(const struct evaluation *evaluation, const char *host, bool writing)
{
    const char *kind = writing ? "output" : "input";
    const char *key = writing ? "outputs" : "inputs";
    const char *protected = NULL;

    if (!host)
        return true;
    ssize_t index = find_folder(
        evaluation, writing ? &evaluation->policy->outputs : &evaluation->policy->inputs, host,
        &protected);

    if (index >= 0)
    protected = find_own_file(evaluation, host, writing);
    if (!protected)
        return decide_by_entry(evaluation, kind, host, key, index);
    return decision_deny(
        evaluation->decision, kind, host, key,
        "the %s '%.400s' would reach %.400s, which belongs to mayfly or the policy, "
        "and no entry in \"%s\" can allow that",
        kind, host, protected, key);
}

/* The host name and the guest name must both match, so that renaming a file as it is copied in
 * cannot bypass "accepts". */
static bool check_accepted(const struct evaluation *evaluation, const struct policy_copy *copy)
{
    struct rule_name key = rule_name("tools.%s.accepts", evaluation->call);
    const char *kind = copy->is_folder ? "folder" : "file";

    if (fnmatch(TOOL_INBOX "/?*", copy->guest, FNM_PATHNAME) != 0)
        return decision_deny(evaluation->decision, kind, copy->guest, key.text,
                             "%s lets files land only in " TOOL_INBOX ", not at '%.600s'", key.text,
                             copy->guest);
    if (copy->host && names_find_file(&evaluation->tool->accepts, copy->host, copy->is_folder) < 0)
        return decide_by_entry(evaluation, kind, pathname_last(copy->host), key.text, -1);
    return decide_by_entry(
        evaluation, kind, pathname_last(copy->guest), key.text,
        names_find_file(&evaluation->tool->accepts, copy->guest, copy->is_folder));
}

static bool check_required(const struct evaluation *evaluation)
{
    const struct policy_request *request = evaluation->request;

    for (size_t i = 0; evaluation->tool && i < evaluation->tool->required.count; i++) {
        const struct names pattern = {&evaluation->tool->required.items[i], 1};
        bool found = false;

        for (size_t j = 0; j < request->input_count; j++)
            found |= names_find_file(&pattern, request->inputs[j].guest,
                                     request->inputs[j].is_folder) >= 0;
        if (!found)
            return decision_deny(evaluation->decision, "file", *pattern.items,
                                 rule_name("tools.%s.requires", evaluation->call).text,
                                 "the call has no file that matches '%.600s', which "
                                 "tools.%s.requires asks for",
                                 *pattern.items, evaluation->call);
    }
    return true;
}

static bool check_returned(const struct evaluation *evaluation, const struct policy_copy *copy)
{
    return decide_by_entry(evaluation, "file", copy->guest,
                           rule_name("tools.%s.returns", evaluation->call).text,
                           names_find_path(&evaluation->tool->returns, copy->guest));
}

static bool check_copies(const struct evaluation *evaluation)
{
    const struct policy_request *request = evaluation->request;

    for (size_t i = 0; i < json_length(request->read_files); i++) {
        if (!check_host_path(evaluation,
                             json_text(json_object_array_get_idx(request->read_files, i)), false))
            return false;
    }
    for (size_t i = 0; i < request->input_count; i++) {
        if (!check_host_path(evaluation, request->inputs[i].host, false) ||
            (evaluation->tool && !check_accepted(evaluation, &request->inputs[i])))
            return false;
    }
    for (size_t i = 0; i < request->output_count; i++) {
        if (!check_host_path(evaluation, request->outputs[i].host, true) ||
            (evaluation->tool && !check_returned(evaluation, &request->outputs[i])))
            return false;
    }
    return true;
}

static bool check_egress_rules(const struct evaluation *evaluation)
{
    const char *refused;
    SCOPED_JSON json_object *rules = egress_rules_for(
        evaluation->policy, evaluation->tool, &evaluation->request->requested_egress, &refused);
    json_object *rule;

    if (!rules)
        return decide_by_entry(evaluation, "egress", refused,
                               evaluation->tool && !evaluation->tool->inherits_egress
                                   ? rule_name("tools.%s.egress", evaluation->call).text
                                   : "egress",
                               -1);
    for (size_t i = 0; (rule = json_object_array_get_idx(rules, i)); i++) {
        struct endpoint target = {.port = (uint16_t)plan_number(rule, "port")};
        snprintf(target.host, sizeof(target.host), "%s", json_get_text(rule, "host"));
        grant(evaluation, "egress", endpoint_format(&target, 0).text, json_get_text(rule, "name"));
        if (json_get_text(rule, "secret"))
            grant(evaluation, "secret", json_get_text(rule, "secret"), json_get_text(rule, "name"));
    }
    return true;
}

static bool check_volumes(const struct evaluation *evaluation)
{
    for (size_t i = 0; i < json_length(evaluation->request->volumes); i++) {
        json_object *mount = json_object_array_get_idx(evaluation->request->volumes, i);

        if (!volume_rules_decide(evaluation->policy, json_get_text(mount, "name"),
                                 !json_get_flag(mount, "read_only"), evaluation->decision))
            return false;
    }
    return true;
}

static bool check_webhook(const struct evaluation *evaluation)
{
    const struct endpoint *webhook = evaluation->request->webhook;
    ssize_t index;

    if (!webhook)
        return true;
    policy_find_webhook(evaluation->policy, webhook, &index);
    return decide_by_entry(evaluation, "webhook", endpoint_format(webhook, 0).text, "webhooks",
                           index);
}

void policy_decide(const struct policy *policy, const struct policy_request *request,
                   struct decision *decision)
{
    const struct tool *tool = request->tool ? policy_tool(policy, request->tool) : NULL;
    const struct evaluation evaluation = {policy, request, tool,
                                          request->tool ? request->tool : POLICY_RUN, decision};

    decision_free(decision);
    *decision = (struct decision){.verdict = VERDICT_ALLOW, .grants = json_new_array()};
    bool granted = check_call(&evaluation) && check_machine(&evaluation) &&
                   check_built(&evaluation) && check_volumes(&evaluation);
    for (enum limit limit = 0; granted && limit < LIMIT_COUNT; limit++)
        granted = check_limit(&evaluation, limit);
    /* Egress comes last. Its grants can be many, and the audit log keeps only a list's start. */
    if (!granted || !check_copies(&evaluation) || !check_required(&evaluation) ||
        !check_webhook(&evaluation) ||
        !decide_published_ports(policy, request->publish, decision) ||
        !check_egress_rules(&evaluation))
        return;
    if (request->session)
        decision->limits.of[LIMIT_OF_TIMEOUT] = policy->session_lifetime;
    if (request->is_volume_helper) {
        decision->limits.of[LIMIT_OF_TIMEOUT] = VOLUME_HELPER_TIMEOUT;
        decision->limits.of[LIMIT_OF_CPU_TIME] = UNLIMITED;
        return;
    }
    if (tool && tool->approval) {
        decision->verdict = VERDICT_APPROVE;
        snprintf(decision->rule, sizeof(decision->rule), "tools.%s.approval", tool->name);
        error_set(&decision->reason, ERROR_APPROVAL, "every call of '%s' needs approval",
                  tool->name);
    }
    if (!request->passed_history)
        decide_by_history(policy, tool, request->history, decision);
}

void policy_decide_copies(const struct policy *policy, const struct policy_request *request,
                          struct decision *decision)
{
    *decision = (struct decision){VERDICT_ALLOW, "sessions", .grants = json_new_array()};
    check_copies(&(struct evaluation){policy, request, .decision = decision});
}

void policy_decide_command(const struct policy *policy, const struct policy_request *request,
                           struct decision *decision)
{
    const struct evaluation evaluation = {policy, request, .decision = decision};

    *decision = (struct decision){VERDICT_ALLOW, "sessions", .grants = json_new_array()};
    if (check_limit(&evaluation, LIMIT_OF_MAX_OUTPUT))
        check_webhook(&evaluation);
}

void policy_decide_without(const struct policy_request *request, struct decision *decision)
{
    const struct evaluation evaluation = {.request = request, .decision = decision};
    const bool is_mayflys = request->is_volume_helper || request->is_build_step;
    const struct {
        bool needed;
        const char *kind, *target, *key;
    } needs[] = {
        {request->session, "session", "session", "sessions"},
        {!request->session && !is_mayflys, "command", request->program, "commands"},
        {true, "engine", request->engine, "engines"},
        {!request->is_volume_helper && !request->is_own_image, "image", request->image, "images"},
        {request->needs_pull, "image", request->image, "pull"},
        {request->builds, "image", request->image ?: IMAGE_DEFAULT, "build"},
        {request->weak_jail, "engine", request->engine, "allow_weak_jail"},
    };

    decision_free(decision);
    *decision = (struct decision){VERDICT_ALLOW, "no policy", .grants = json_new_array()};
    for (size_t i = 0; i < ARRAY_LEN(needs); i++) {
        if (needs[i].needed && needs[i].target)
            grant(&evaluation, needs[i].kind, needs[i].target, needs[i].key);
    }
    for (size_t i = 0; i < json_length(request->read_files); i++)
        grant(&evaluation, "input", json_text(json_object_array_get_idx(request->read_files, i)),
              "inputs");
    for (size_t i = 0; i < request->input_count; i++) {
        if (request->inputs[i].host)
            grant(&evaluation, "input", request->inputs[i].host, "inputs");
    }
    for (size_t i = 0; i < request->output_count; i++) {
        if (request->outputs[i].host)
            grant(&evaluation, "output", request->outputs[i].host, "outputs");
    }
    for (const char *const *text = request->publish; text && *text; text++)
        grant(&evaluation, "port", *text, "sessions.ports.allow");
}

bool policy_allows_reading(const struct policy *policy, const struct policy_request *request,
                           const char *path)
{
    SCOPED_DECISION struct decision decision = {.grants = json_new_array()};
    const struct evaluation evaluation = {policy, request, .decision = &decision};

    return check_host_path(&evaluation, path, false);
}

void decision_free(struct decision *decision)
{
    json_release(&decision->denial);
    json_release(&decision->grants);
}

const char *verdict_name(enum verdict verdict)
{
    return verdict == VERDICT_ALLOW ? "allow" : verdict == VERDICT_APPROVE ? "approve" : "deny";
}
