#include "vmm/server/api/e2b/creation.h"

#include <string.h>

#include "vmm/base/json_list.h"
#include "vmm/image/image.h"
#include "vmm/server/api/e2b/members.h"
#include "vmm/server/api/e2b/saving.h"
#include "vmm/server/node.h"

#define E2B_DEFAULT_TIMEOUT (300 * SECOND)
#define ALL_TRAFFIC "0.0.0.0/0"
#define INTERPRETER_TEMPLATE "code-interpreter-v1"

int creation_timeout(json_object *body, int64_t *timeout, struct error *err)
{
    if (member_number(body, "timeout", INT32_MAX, timeout, err) < 0)
        return -1;
    *timeout = member_find(body, "timeout") ? *timeout * SECOND : E2B_DEFAULT_TIMEOUT;
    return 0;
}

static bool is_set(json_object *value)
{
    if (json_object_is_type(value, json_type_array))
        return json_object_array_length(value) > 0;
    if (json_object_is_type(value, json_type_object))
        return json_object_object_length(value) > 0;
    return json_object_get_boolean(value);
}

/* Refuses a member that is not in `known`, unless it is null, false or empty. Those are deleted,
 * since the config is kept and they could hold anything. */
static int refuse_unknown_members(json_object *object, const char *prefix, const char *const *known,
                                  struct error *err)
{
    json_object_object_foreach (object, key, value) {
        json_object *enabled = json_get(value, "enabled", json_type_boolean);
        if (text_list_has(known, key))
            continue;
        if (is_set(enabled ? enabled : value))
            return fail(err, ERROR_NOT_SUPPORTED, "mayfly does not support '%s%.80s' in a sandbox",
                        prefix, key);
        json_object_object_del(object, key);
    }
    return 0;
}

static bool is_usable(const struct policy *policy, const char *name)
{
    SCOPED_IMAGE struct image image = IMAGE_NONE;
    struct error ignored;

    return policy_find_image(policy, name) >= 0 && image_open(&image, name, &ignored) == 0;
}

static const char *image_for(const struct policy *policy, const char *template)
{
    if (!strcmp(template, "base"))
        return IMAGE_DEFAULT;
    if (strcmp(template, INTERPRETER_TEMPLATE) != 0 || is_usable(policy, template))
        return template;
    return is_usable(policy, "data") ? "data" : IMAGE_DEFAULT;
}

/* A misspelt setting must not pass for one of the caller's own labels. */
static int refuse_unknown_settings(json_object *metadata, struct error *err)
{
    static const char *const known[] = {"mayfly.memory", "mayfly.disk", "mayfly.cpus",
                                        "mayfly.task", NULL};

    if (!metadata)
        return 0;
    json_object_object_foreach (metadata, key, value) {
        (void)value;
        if (!strncasecmp(key + strspn(key, " \t"), "mayfly.", strlen("mayfly.")) &&
            !text_list_has(known, key))
            return fail(err, ERROR_BAD_REQUEST,
                        "there is no setting '%.80s': the keys that begin with 'mayfly.' are "
                        "mayfly.memory, mayfly.disk, mayfly.cpus and mayfly.task",
                        key);
    }
    return 0;
}

/* Refuses 0, which would otherwise be taken to mean the default size. */
static int read_size(json_object *metadata, const char *key, uint64_t *size, struct error *err)
{
    const char *text = json_get_text(metadata, key);

    if (text && units_parse_size(text, size, err) < 0)
        return fail_within(err, "'%s'", key);
    return text && *size == 0 ? fail(err, ERROR_BAD_REQUEST, "'%s' must be more than 0", key) : 0;
}

/* E2B takes a sandbox's size from its template, so the SDKs have no other way to pass these. */
static int read_settings(struct sandbox_request *request, json_object *metadata, struct error *err)
{
    int64_t cpus;

    request->task = json_get_text(metadata, "mayfly.task");
    if (refuse_unknown_settings(metadata, err) < 0 ||
        read_size(metadata, "mayfly.memory", &request->vm_size.memory, err) < 0 ||
        read_size(metadata, "mayfly.disk", &request->vm_size.disk, err) < 0 ||
        member_number(metadata, "mayfly.cpus", VM_CPUS_MAX, &cpus, err) < 0)
        return fail_within(err, "in 'metadata'");
    if (cpus == 0 && member_find(metadata, "mayfly.cpus"))
        return fail(err, ERROR_BAD_REQUEST, "in 'metadata': 'mayfly.cpus' must be more than 0");
    request->vm_size.cpus = (unsigned)cpus;
    return 0;
}

/* The API and the JavaScript SDK spell this option differently. False in either turns it off. */
static int read_offline(json_object *config, bool *offline, struct error *err)
{
    static const char *const keys[] = {"allow_internet_access", "allowInternetAccess"};
    json_object *allowed;

    *offline = false;
    for (size_t i = 0; i < ARRAY_LEN(keys); i++) {
        if (member_of_type(config, keys[i], json_type_boolean, &allowed, err) < 0)
            return -1;
        *offline |= allowed && !json_object_get_boolean(allowed);
    }
    return 0;
}

/* A sandbox can only narrow what its policy grants: to some hosts, or to none. */
static int read_network(struct e2b_sandbox *sandbox, struct error *err)
{
    static const char *const known[] = {"allowOut", "denyOut", NULL};
    json_object *network;
    json_object *allowed;
    json_object *denied;
    bool offline;

    if (read_offline(sandbox->config, &offline, err) < 0 ||
        member_of_type(sandbox->config, "network", json_type_object, &network, err) < 0 ||
        (network && refuse_unknown_members(network, "network.", known, err) < 0) ||
        member_of_type(network, "allowOut", json_type_array, &allowed, err) < 0 ||
        member_of_type(network, "denyOut", json_type_array, &denied, err) < 0)
        return -1;
    SCOPED_FREE const char **denials = json_text_list(denied, 0);
    sandbox->allow = json_text_list(allowed, 0);
    if (!sandbox->allow || !denials)
        return fail(err, ERROR_BAD_REQUEST, "'allowOut' and 'denyOut' must be lists of strings");
    if (*denials && !text_list_has(denials, ALL_TRAFFIC))
        return fail(
            err, ERROR_NOT_SUPPORTED,
            "'network.denyOut' can only deny all traffic: list what is wanted in 'allowOut'");
    if (text_list_has(sandbox->allow, ALL_TRAFFIC))
        return 0;
    sandbox->request.requested_egress.allow = sandbox->allow;
    sandbox->request.requested_egress.none = !*sandbox->allow && (*denials || offline);
    return 0;
}

int creation_check_memory(json_object *body, const char *key, struct error *err)
{
    bool keeps_memory;

    if (member_flag(body, key, &keeps_memory, err) < 0)
        return -1;
    if (!keeps_memory && member_find(body, key))
        return fail(err, ERROR_NOT_SUPPORTED, "mayfly's snapshots always hold the memory too");
    return 0;
}

/* Reads "autoPause". If saving is not possible it fails now, not when the sandbox expires. */
static int read_expiry(struct e2b_sandbox *sandbox, struct error *err)
{
    const struct policy *policy = sandbox->tenant->policy;
    struct engine_choice choice;
    bool pauses;

    if (member_flag(sandbox->config, "autoPause", &pauses, err) < 0 ||
        (pauses && creation_check_memory(sandbox->config, "autoPauseMemory", err) < 0))
        return -1;
    if (!pauses)
        return 0;
    if (engine_choose(names_find(&policy->engines, "kvm") < 0 ? "qemu" : sandbox->request.engine,
                      &choice, err) < 0 ||
        session_check_saving(policy, choice.engine, err) < 0)
        return -1;
    session_on_expiry(sandbox->session, saving_pause_later);
    return 0;
}

int creation_read(struct e2b_sandbox *sandbox, struct session_snapshot *snapshot, struct error *err)
{
    static const char *const known[] = {"templateID",
                                        "timeout",
                                        "metadata",
                                        "envVars",
                                        "secure",
                                        "allow_internet_access",
                                        "network",
                                        "autoPause",
                                        "autoPauseMemory",
                                        "allowInternetAccess",
                                        NULL};
    json_object *metadata;
    int64_t timeout;
    bool flag;

    if (refuse_unknown_members(sandbox->config, "", known, err) < 0 ||
        member_flag(sandbox->config, "secure", &flag, err) < 0 ||
        member_flag(sandbox->config, "autoPauseMemory", &flag, err) < 0 ||
        member_text(sandbox->config, "templateID", &sandbox->template, err) < 0 ||
        creation_timeout(sandbox->config, &timeout, err) < 0 ||
        member_map(sandbox->config, "metadata", &metadata, err) < 0 ||
        read_settings(&sandbox->request, metadata, err) < 0 ||
        node_check_task(&sandbox->request, err) < 0 || read_network(sandbox, err) < 0 ||
        !(sandbox->variables = member_variables(sandbox->config, "envVars", err)) ||
        !(sandbox->session = session_new(timeout, err)))
        return -1;
    sandbox->request.env = sandbox->env = json_text_list(sandbox->variables, 0);
    if (!sandbox->env)
        return fail_memory(err);
    if (!sandbox->template || !*sandbox->template) {
        json_set_text(sandbox->config, "templateID", "base");
        sandbox->template = "base";
    }
    if (snapshot)
        session_start_from(sandbox->session, snapshot, &sandbox->request);
    else
        sandbox->request.image = image_for(sandbox->tenant->policy, sandbox->template);
    return read_expiry(sandbox, err);
}
