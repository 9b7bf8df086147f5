#include "vmm/sandbox/settings.h"

#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/sandbox/spec.h"

json_object *settings_save(const struct sandbox_request *request)
{
    const struct session_request *session = &request->session;
    json_object *settings = json_new_object();

    json_set_text(settings, "task", request->task);
    json_set_text(settings, "user", request->user);
    json_set_text(settings, "workdir", request->workdir);
    json_set_int(settings, "timeout", session->asked.timeout);
    json_set_int(settings, "cpu_time", session->asked.cpu_time);
    json_set_int(settings, "idle", session->idle);
    json_set_flag(settings, "pauses", session->pauses);
    json_set_flag(settings, "pauses_disk_only", session->pauses_disk_only);
    json_set_flag(settings, "auto_resume", session->auto_resume);
    json_set_flag(settings, "no_egress", request->requested_egress.none);
    json_set(settings, "allow", json_new_text_array(request->requested_egress.allow));
    json_set(settings, "secrets", json_new_text_array(request->requested_egress.secrets));
    if (request->requested_egress.changed)
        json_set(settings, "changed", json_new_text_array(request->requested_egress.changed));
    json_set(settings, "labels", json_new_text_array(request->labels));
    json_set(settings, "publish", json_new_text_array(request->publish));
    return settings;
}

/* NULL for an empty list. */
static const char **load_list(json_object *settings, const char *key)
{
    json_object *list = json_get(settings, key, json_type_array);

    return json_length(list) ? json_text_list(list, 0) : NULL;
}

void settings_load(struct sandbox_request *request, const struct origin_vm *origin,
                   struct sandbox_entry *resumes)
{
    json_object *settings = spec_part(origin->spec, "settings");

    request->task = json_get_text(settings, "task");
    request->user = json_get_text(settings, "user");
    request->workdir = json_get_text(settings, "workdir");
    request->timeout = spec_number(settings, "timeout");
    request->cpu_time = spec_number(settings, "cpu_time");
    request->session.wanted = true;
    request->session.idle = spec_number(settings, "idle");
    request->session.pauses = json_get_flag(settings, "pauses");
    request->session.pauses_disk_only = json_get_flag(settings, "pauses_disk_only");
    request->session.auto_resume = json_get_flag(settings, "auto_resume");
    request->requested_egress.none = json_get_flag(settings, "no_egress");
    request->requested_egress.allow = load_list(settings, "allow");
    request->requested_egress.secrets = load_list(settings, "secrets");
    json_object *changed = json_get(settings, "changed", json_type_array);
    request->requested_egress.changed =
        changed ? load_list(settings, "changed") ?: memory_new(1, sizeof(char *)) : NULL;
    request->session.resumes = resumes;
    /* A copy cannot have the same ports of the host. */
    request->publish = resumes ? load_list(settings, "publish") : NULL;
    request->labels = load_list(settings, "labels");
    sandbox_request_start_from(request, origin);
}

void settings_free(struct sandbox_request *request)
{
    free((void *)request->requested_egress.allow);
    free((void *)request->requested_egress.secrets);
    free((void *)request->requested_egress.changed);
    free((void *)request->labels);
    free((void *)request->publish);
}

static bool differs(uint64_t asked, uint64_t saved)
{
    return asked && asked != saved;
}

int settings_start_from(struct sandbox_request *request, const struct origin_vm *origin,
                        struct error *err)
{
    json_object *settings = spec_part(origin->spec, "settings");
    const struct vm_size size = spec_vm_size(spec_part(origin->spec, "vm"));

    if (request->image || request->cold || differs(request->vm_size.memory, size.memory) ||
        differs(request->vm_size.disk, size.disk) || differs(request->vm_size.cpus, size.cpus))
        return fail(err, ERROR_BAD_REQUEST,
                    "a snapshot sets the VM, so leave out image, memory, disk, cpus and cold");
    request->user = request->user ? request->user : json_get_text(settings, "user");
    request->workdir = request->workdir ? request->workdir : json_get_text(settings, "workdir");
    sandbox_request_start_from(request, origin);
    return 0;
}
