#include "vmm/sandbox/spec.h"

#include "vmm/base/calendar.h"
#include "vmm/base/json_list.h"
#include "vmm/base/pathname.h"
#include "vmm/base/spawner.h"
#include "vmm/policy/excerpt.h"
#include "vmm/sandbox/egress_plan.h"
#include "vmm/sandbox/image_stamp.h"
#include "vmm/sandbox/publish.h"
#include "vmm/sandbox/sandbox.h"
#include "vmm/sandbox/settings.h"

int64_t spec_number(json_object *object, const char *key)
{
    int64_t value;

    return json_get_int(object, key, 0, INT64_MAX, &value) ? value : 0;
}

int64_t spec_span(json_object *object, const char *key)
{
    int64_t value;

    return json_get_int(object, key, 0, INT64_MAX, &value) ? value : NO_DEADLINE;
}

json_object *spec_part(json_object *spec, const char *key)
{
    return json_get(spec, key, json_type_object);
}

struct vm_size spec_vm_size(json_object *vm)
{
    return (struct vm_size){(uint64_t)spec_number(vm, "memory"), (uint64_t)spec_number(vm, "disk"),
                            (unsigned)spec_number(vm, "cpus")};
}

int spec_check_saving(const struct policy *policy, struct error *err)
{
    if (policy && policy->snapshots.max == 0)
        return fail(err, ERROR_DENIED,
                    "denied: pausing, forking and snapshots need \"sessions.snapshots\" in the "
                    "policy");
    return 0;
}

/* What the image asks to run before its template is saved, or NULL. Only a session's template keeps
 * an interpreter. What a warm-up writes must not become part of a new image. */
static json_object *describe_warm_up(const struct sandbox_request *request,
                                     const struct engine *engine, const struct image *image)
{
    const char *imports = request->session.wanted ? image->warm_imports : NULL;

    if (!engine_can_save(engine) || request->cold || request->session.origin ||
        request->layer >= 0 || (!image->warm_up && !imports))
        return NULL;
    json_object *plan = json_new_object();
    json_set(plan, "command", json_copy(image->warm_up));
    json_set(plan, "env", json_copy(image->env));
    json_set_text(plan, "user", image->user);
    json_set_text(plan, "workdir", image->workdir);
    json_set_text(plan, "imports", imports);
    return plan;
}

/* A request can only shorten the policy's time. */
static int64_t idle_time(const struct sandbox_request *request)
{
    const int64_t granted = request->policy ? (int64_t)request->policy->session_idle : 0;
    const int64_t asked = request->session.idle;

    return granted && asked ? MIN(granted, asked) : MAX(granted, asked);
}

json_object *spec_vm(const struct sandbox_request *request, const struct engine *engine,
                     const struct image *image)
{
    json_object *vm = json_new_object();
    struct error ignored;

    json_set_text(vm, "engine", engine_name(engine));
    json_set_text(vm, "connect", engine_is_libvirt(engine) ? engine_connected_uri() : NULL);
    json_set_int(vm, "memory", (int64_t)request->vm_size.memory);
    json_set_int(vm, "disk", (int64_t)request->vm_size.disk);
    json_set_int(vm, "cpus", request->vm_size.cpus);
    json_set_text(vm, "image_digest", image->digest);
    json_set_flag(vm, "cold", request->cold);
    json_set_flag(vm, "allow_weak_jail", request->allow_weak_jail);
    json_set_flag(vm, "can_save",
                  request->session.wanted &&
                      (idle_time(request) || spec_check_saving(request->policy, &ignored) == 0));
    json_set(vm, "warm_up", describe_warm_up(request, engine, image));
    return vm;
}

/* The paths are made absolute, since readers of the spec have other working folders. */
static json_object *describe_audit(const struct audit_context *audit, struct error *err)
{
    const struct audit_settings *settings = &audit->log.settings;
    char path[PATH_MAX];
    char key_file[PATH_MAX];

    if (!pathname_resolve(audit->log.path, path) ||
        (settings->key_file && !pathname_resolve(settings->key_file, key_file))) {
        error_set_errno(err, "cannot tell where the audit log or its key is");
        return NULL;
    }
    json_object *about = json_new_object();
    json_set_text(about, "path", path);
    json_set_text(about, "key_file", settings->key_file ? key_file : NULL);
    json_set_int(about, "rotate_size", (int64_t)settings->rotate_size);
    json_set_int(about, "retention", settings->retention);
    json_set_flag(about, "full_input", audit->streams[0].keeps_text);
    json_set_flag(about, "full_output", audit->streams[1].keeps_text);
    return about;
}

int spec_open_log(json_object *spec, struct audit *log, struct error *err)
{
    json_object *about = spec_part(spec, "audit");
    const struct audit_settings settings = {
        .path = json_get_text(about, "path"),
        .key_file = json_get_text(about, "key_file"),
        .rotate_size = (uint64_t)spec_number(about, "rotate_size"),
        .retention = spec_number(about, "retention"),
    };

    if (audit_open(log, &settings, err) == 0)
        return 0;
    /* A server may not know the log of a sandbox that another process started. */
    struct spawner_call adopt = SPAWNER_CALL(SPAWNER_ADOPT_LOG, {settings.path, settings.key_file});
    struct error ignored;
    if (log->fd >= 0 || !spawner_is_attached() || spawner_call(&adopt, &ignored) < 0)
        return -1;
    return audit_open(log, &settings, err);
}

int spec_record(json_object *spec, struct audit *log, const char *event, json_object *details,
                struct error *err)
{
    SCOPED_JSON json_object *taken = details;

    if (audit_add(log, event, spec_part(spec, "context"), taken, err) < 0)
        return -1;
    return audit_flush(log, err);
}

static json_object *describe_snapshots(const struct sandbox *sandbox)
{
    const struct policy *policy = sandbox->request.policy;
    json_object *about = json_new_object();
    struct error refusal;

    if (spec_check_saving(policy, &refusal) < 0) {
        json_set(about, "refused", control_error_json(&refusal));
        return about;
    }
    if (policy) {
        json_set_int(about, "max", (int64_t)policy->snapshots.max);
        json_set_int(about, "max_size", (int64_t)policy->snapshots.max_size);
    }
    if (policy && policy->snapshots.lifetime)
        json_set_int(about, "lifetime", (int64_t)policy->snapshots.lifetime);
    json_set_flag(about, "at_expiry", sandbox->request.session.pauses);
    return about;
}

/* Going idle buys a sandbox no time: it wakes with what it had left. */
static void carry_on(json_object *spec, const struct sandbox_entry *idle)
{
    json_object *left = spec_part(idle->status, "idle");
    const int64_t end = spec_span(left, "lifetime_end");
    const int64_t cpu_time = spec_number(left, "cpu_time");

    json_set_int(spec, "lifetime", spec_number(idle->spec, "lifetime"));
    if (end != NO_DEADLINE)
        json_set_int(spec, "timeout",
                     MIN(spec_span(spec, "timeout"), MAX(end - calendar_now(), 0)));
    if (cpu_time)
        json_set_int(spec, "cpu_time", MIN(spec_number(spec, "cpu_time") ?: cpu_time, cpu_time));
}

static bool has_brought_image(const struct session_request *session)
{
    return session->origin && json_get_flag(session->origin->spec, "brought_image");
}

/* What needs a grant besides the session itself. */
static int check_session(const struct sandbox *sandbox, struct error *err)
{
    const struct session_request *session = &sandbox->request.session;
    const struct policy *policy = sandbox->request.policy;
    const bool may_idle = policy && policy->session_idle;
    const bool wakes = session->resumes && session->resumes->is_idle;

    if (has_brought_image(session) && policy && !policy->build &&
        names_find(&policy->images, "*") < 0)
        return fail(
            err, ERROR_DENIED,
            "denied: its image came with an imported snapshot, which needs \"build\": true, "
            "or \"*\" among \"images\", in the policy");
    if (session->pauses || session->is_import || (session->origin && !wakes) ||
        (session->idle && !may_idle))
        return spec_check_saving(policy, err);
    return 0;
}

json_object *spec_image_record(const struct image *image)
{
    json_object *record = json_copy(image->record);

    if (record) {
        json_object_object_del(record, "history");
        json_object_object_del(record, "layers");
    }
    return record;
}

static void add_session(json_object *spec, const struct sandbox *sandbox)
{
    const struct sandbox_request *request = &sandbox->request;
    const struct sandbox_entry *resumed = request->session.resumes;
    struct image_stamp stamp;

    if (image_stamp_take(&stamp, &sandbox->image) == 0)
        image_stamp_set(spec, &stamp);
    json_set_flag(spec, "brought_image", has_brought_image(&request->session));
    json_set_flag(spec, "session", true);
    json_set_text(spec, "name", resumed ? resumed->name : request->session.name);
    json_set_int(spec, "expires_in", request->session.expires_in);
    json_set_int(spec, "lifetime", request->session.expires_in);
    json_set_int(spec, "idle", idle_time(request));
    json_set(spec, "settings", settings_save(request));
    json_set(spec, "secrets", json_new_text_array(request->requested_egress.secrets));
    json_set(spec, "egress",
             egress_rules_of_session(request->policy, sandbox->tool, &request->requested_egress));
    json_set(spec, "egress_digests",
             egress_plan_digests(request->policy, json_get(spec, "egress", json_type_array)));
    json_set(spec, "image_record", spec_image_record(&sandbox->image));
    json_set(spec, "snapshots", describe_snapshots(sandbox));
    if (resumed)
        json_set_int(spec, "created", resumed->created);
    if (resumed && resumed->is_idle)
        carry_on(spec, resumed);
    if (request->policy)
        json_set(spec, "policy", policy_excerpt(request->policy));
}

json_object *spec_new(const struct sandbox *sandbox, struct error *err)
{
    const struct sandbox_request *request = &sandbox->request;
    json_object *audit =
        check_session(sandbox, err) < 0 ? NULL : describe_audit(&sandbox->audit, err);

    if (!audit)
        return NULL;
    json_object *spec = json_new_object();
    json_set_int(spec, "version", SPEC_VERSION);
    json_set_text(spec, "id", sandbox->result->id);
    json_set_int(spec, "created", calendar_now());
    json_set_text(spec, "key", request->key_name);
    json_set_text(spec, "key_id", request->key_id);
    json_set_text(spec, "task", request->task);
    json_set(spec, "context", json_copy(sandbox->audit.context));
    json_set(spec, "audit", audit);
    json_set(spec, "vm", spec_vm(request, sandbox->choice.engine, &sandbox->image));
    json_set_int(spec, "jail", request->policy ? request->policy->jail : 0);
    json_set_text(spec, "image", request->image);
    json_set_text(spec, "user", sandbox->command.user);
    json_set_text(spec, "workdir", sandbox->command.workdir);
    json_set_flag(spec, "make_workdir", sandbox->command.make_workdir);
    json_set_flag(spec, "builds", request->layer >= 0);
    if (sandbox->volumes) {
        json_set(spec, "volumes", json_copy(sandbox->volumes));
        json_set_flag(spec, "volume_helper", request->is_volume_helper);
    }
    json_set_int(spec, "cpu_time", request->cpu_time);
    spec_add_ports(spec, request);
    if (request->timeout != NO_DEADLINE)
        json_set_int(spec, "timeout", request->timeout);
    if (request->session.wanted)
        add_session(spec, sandbox);
    return spec;
}
