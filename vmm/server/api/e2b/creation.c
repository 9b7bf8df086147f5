#include "vmm/server/api/e2b/creation.h"

#include <string.h>

#include "vmm/base/json_list.h"
#include "vmm/image/image.h"
#include "vmm/sandbox/audit_context.h"
#include "vmm/server/api/e2b/denied_ranges.h"
#include "vmm/server/api/e2b/members.h"
#include "vmm/server/api/e2b/volumes.h"
#include "vmm/server/ports/access.h"

#define E2B_DEFAULT_TIMEOUT (300 * SECOND)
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

/* Refuses a member that is not in `known`, unless it is null, false or empty. */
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
    }
    return 0;
}

bool creation_has_image(const struct policy *policy, const char *name)
{
    SCOPED_IMAGE struct image image = IMAGE_NONE;
    struct error ignored;

    return policy_find_image(policy, name) >= 0 && image_open(&image, name, &ignored) == 0;
}

const char *creation_image(const struct policy *policy, const char *template)
{
    if (!strcmp(template, "base"))
        return IMAGE_DEFAULT;
    if (strcmp(template, INTERPRETER_TEMPLATE) != 0 || creation_has_image(policy, template))
        return template;
    return creation_has_image(policy, "data") ? "data" : IMAGE_DEFAULT;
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

int creation_size(json_object *body, struct vm_size *size, struct error *err)
{
    int64_t cpus;
    int64_t memory;

    if (member_number(body, "cpuCount", VM_CPUS_MAX, &cpus, err) < 0 ||
        member_number(body, "memoryMB", INT32_MAX, &memory, err) < 0)
        return -1;
    if ((!cpus && member_find(body, "cpuCount")) || (!memory && member_find(body, "memoryMB")))
        return fail(err, ERROR_BAD_REQUEST, "'cpuCount' and 'memoryMB' must be more than 0");
    *size = (struct vm_size){.memory = (uint64_t)memory * MIB, .cpus = (unsigned)cpus};
    return 0;
}

/* Most of the SDKs have no other way to pass these. They replace the size in the request. */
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
    request->vm_size.cpus = (unsigned)cpus ?: request->vm_size.cpus;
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
static int read_hosts(struct creation *creation, json_object *config, json_object *network,
                      struct error *err)
{
    json_object *allowed;
    json_object *denied;
    bool offline;

    if (read_offline(config, &offline, err) < 0 ||
        member_of_type(network, "allowOut", json_type_array, &allowed, err) < 0 ||
        member_of_type(network, "denyOut", json_type_array, &denied, err) < 0)
        return -1;
    SCOPED_FREE const char **denials = json_text_list(denied, 0);
    creation->allow = json_text_list(allowed, 0);
    if (!creation->allow || !denials)
        return fail(err, ERROR_BAD_REQUEST, "'allowOut' and 'denyOut' must be lists of strings");
    if (*denials && !text_list_has(denials, ALL_TRAFFIC)) {
        /* As in E2B, what is allowed wins over what is denied. */
        const bool is_settled = offline || *creation->allow;

        creation->spared =
            denied_ranges_spare(is_settled ? NULL : creation->request.policy, denials, err);
        if (!creation->spared)
            return -1;
        if (!is_settled) {
            free(creation->allow);
            creation->allow = json_text_list(creation->spared, 0);
        }
    }
    if (text_list_has(creation->allow, ALL_TRAFFIC))
        return 0;
    creation->request.requested_egress.allow = creation->allow;
    creation->request.requested_egress.none = !*creation->allow && (*denials || offline);
    return 0;
}

static int read_network(struct creation *creation, json_object *config, struct error *err)
{
    static const char *const known[] = {
        "allowOut", "denyOut", "allowPublicTraffic", "maskRequestHost", "exposeLocalhostPorts",
        NULL};
    json_object *network;
    json_object *exposes;

    if (member_of_type(config, "network", json_type_object, &network, err) < 0 ||
        (network && refuse_unknown_members(network, "network.", known, err) < 0) ||
        member_of_type(network, "exposeLocalhostPorts", json_type_boolean, &exposes, err) < 0 ||
        port_options_read(network, creation->request.policy, creation->config, err) < 0)
        return -1;
    if (exposes && !json_object_get_boolean(exposes))
        return fail(
            err, ERROR_NOT_SUPPORTED,
            "mayfly does not support 'network.exposeLocalhostPorts: false', since it reaches "
            "every port at the guest's localhost: limit the policy's sessions.ports instead");
    return read_hosts(creation, config, network, err);
}

int creation_read_update(struct creation *creation, json_object *body, struct error *err)
{
    static const char *const known[] = {"allowOut", "denyOut", "allow_internet_access",
                                        "allowInternetAccess", NULL};

    if (refuse_unknown_members(body, "network.", known, err) < 0)
        return -1;
    return read_hosts(creation, body, body, err);
}

int creation_disk_only(json_object *body, const char *key, bool *disk_only, struct error *err)
{
    bool keeps_memory;

    if (member_flag(body, key, &keeps_memory, err) < 0)
        return -1;
    *disk_only = !keeps_memory && member_find(body, key);
    return 0;
}

static int read_lifecycle(struct session_request *session, json_object *body, struct error *err)
{
    json_object *auto_resume;

    if (member_flag(body, "autoPause", &session->pauses, err) < 0 ||
        creation_disk_only(body, "autoPauseMemory", &session->pauses_disk_only, err) < 0 ||
        member_of_type(body, "autoResume", json_type_object, &auto_resume, err) < 0 ||
        member_flag(auto_resume, "enabled", &session->auto_resume, err) < 0)
        return -1;
    if (session->auto_resume && session->pauses && session->pauses_disk_only)
        return fail(err, ERROR_BAD_REQUEST, "'autoResume' needs 'autoPauseMemory'");
    return 0;
}

int creation_read(struct creation *creation, const struct tenant *tenant, json_object *body,
                  struct error *err)
{
    static const char *const known[] = {"templateID",
                                        "timeout",
                                        "metadata",
                                        "envVars",
                                        "volumeMounts",
                                        "secure",
                                        "allow_internet_access",
                                        "network",
                                        "autoPause",
                                        "autoPauseMemory",
                                        "autoResume",
                                        "allowInternetAccess",
                                        "cpuCount",
                                        "memoryMB",
                                        "mcp", /* the SDK starts the image's gateway itself */
                                        NULL};
    struct sandbox_request *request = &creation->request;
    const char *template;
    json_object *metadata;
    bool flag;

    *creation = (struct creation){front_request(tenant), .config = json_new_object()};
    if (refuse_unknown_members(body, "", known, err) < 0 ||
        member_flag(body, "secure", &flag, err) < 0 ||
        read_lifecycle(&request->session, body, err) < 0 ||
        member_text(body, "templateID", &template, err) < 0 ||
        creation_timeout(body, &request->session.expires_in, err) < 0 ||
        member_map(body, "metadata", &metadata, err) < 0 ||
        creation_size(body, &request->vm_size, err) < 0 ||
        read_settings(request, metadata, err) < 0 || read_network(creation, body, err) < 0 ||
        !(creation->mounts = volumes_read_mounts(body, err)) ||
        !(creation->variables = member_variables(body, "envVars", err)))
        return -1;
    template = template &&*template ? template : "base";
    request->env = creation->env = json_text_list(creation->variables, 0);
    if (json_length(creation->mounts))
        request->volumes = creation->volumes = json_text_list(creation->mounts, 0);
    creation->label_list = audit_context_labels_from(metadata);
    if (json_length(creation->label_list))
        request->labels = creation->labels = json_text_list(creation->label_list, 0);
    request->image = creation_image(request->policy, template);
    json_set_text(creation->config, "templateID", template);
    json_set(creation->config, "metadata", json_object_get(metadata));
    return 0;
}

void creation_free(struct creation *creation)
{
    json_release(&creation->config);
    json_release(&creation->variables);
    free(TAKE(creation->env));
    json_release(&creation->mounts);
    free(TAKE(creation->volumes));
    free(TAKE(creation->allow));
    json_release(&creation->spared);
    json_release(&creation->label_list);
    free(TAKE(creation->labels));
}
