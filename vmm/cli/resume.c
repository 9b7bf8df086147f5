#include "vmm/cli/resume.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/identity.h"
#include "vmm/sandbox/exec.h"
#include "vmm/sandbox/run.h"
#include "vmm/sandbox/settings.h"
#include "vmm/sandbox/spec.h"
#include "vmm/sandbox/thaw.h"

/* clang-format off */
#define POLICY_OPTION                                                                              \
    {"--policy FILE", option_once, &resume_options.policy_file,                                    \
     "refuse unless it was created under FILE", "$MAYFLY_POLICY"}
/* clang-format on */

const struct option_row resume_policy_option[] = {POLICY_OPTION, {0}};
const struct option_row resume_start_options[] = {
    {"--disk-only", option_flag, &resume_options.order.disk_only,
     "boot from its files, without its memory and its processes", NULL},
    {"--lifetime TIME", option_duration, &resume_options.order.lifetime,
     "it is destroyed after this long (as at its last start)", NULL},
    {"--engine NAME", option_text, &resume_options.engine,
     "kvm, qemu or libvirt (the one that it last ran on)", NULL},
    POLICY_OPTION,
    {0},
};

/* What a server would have set from its own options. */
static int load_surroundings(struct sandbox_request *request, json_object *spec, struct error *err)
{
    json_object *vm = spec_part(spec, "vm");
    const char *uri = json_get_text(vm, "connect");

    request->audit_file = json_get_text(spec_part(spec, "audit"), "path");
    request->audit_key_file = json_get_text(spec_part(spec, "audit"), "key_file");
    request->allow_weak_jail = json_get_flag(vm, "allow_weak_jail");
    if (resume_options.engine) {
        request->engine = resume_options.engine;
        return 0;
    }
    return uri && !engine_connected_uri() ? engine_connect(uri, &request->engine, err) : 0;
}

/* A key's sandbox stays that key's, and its server takes it over. */
static int keep_owner(struct sandbox_request *request, const struct sandbox_entry *paused,
                      struct error *err)
{
    struct store_usage usage;

    request->key_id = paused->key_id;
    request->key_name = json_get_text(paused->spec, "key");
    if (!paused->key_id)
        return 0;
    if (store_measure(paused->key_id, &usage, err) < 0)
        return -1;
    request->session.others =
        usage.sessions - ((paused->is_idle || paused->is_frozen) && usage.sessions);
    return 0;
}

/* It is admitted afresh, under its own policy's file as that is now. `paused` is NULL for a copy.
 */
static int start(const struct origin_vm *origin, struct sandbox_entry *paused,
                 const struct saved_order *order, char id[SANDBOX_ID_SIZE], struct error *err)
{
    const char *path = json_get_text(spec_part(origin->spec, "policy"), "path");
    SCOPED_POLICY struct policy *policy = path ? policy_load(path, err) : NULL;
    SCOPED(settings_free) struct sandbox_request request = SANDBOX_REQUEST_INIT;
    SCOPED_SUPERVISOR struct supervisor_handle supervisor = SUPERVISOR_NONE;
    SCOPED_RESULT struct sandbox_result result = {0};

    settings_load(&request, origin, paused);
    request.policy = policy;
    request.cancel = order->cancel;
    request.session.expires_in = order->lifetime;
    request.session.by = order->by;
    request.session.refuse_cap = resume_options.order.lifetime > 0;
    if ((path && !policy) || load_surroundings(&request, origin->spec, err) < 0 ||
        (paused && keep_owner(&request, paused, err) < 0))
        return -1;
    if (paused && paused->is_frozen)
        return thaw_admit(&request, err);
    sandbox_result_init(&result);
    SCOPED_SANDBOX struct sandbox *sandbox = sandbox_new(&request, &supervisor, &result);
    while (sandbox_advance(sandbox) != SANDBOX_DONE)
        continue;
    memcpy(id, result.id, SANDBOX_ID_SIZE);
    *err = result.error;
    return result.detached ? 0 : -1;
}

static int start_paused(const struct saved_order *order, struct sandbox_entry *entry,
                        struct error *err)
{
    SCOPED(origin_vm_close) struct origin_vm origin = ORIGIN_VM_NONE;
    const bool lost_memory =
        !entry->is_frozen && entry->disk_only && json_get_flag(entry->status, "frozen");
    char id[SANDBOX_ID_SIZE];

    if (store_open_origin(entry, order->disk_only, &origin, err) < 0 ||
        start(&origin, entry, order, id, err) < 0)
        return -1;
    if (lost_memory && !order->disk_only)
        fputs("mayfly: the sandbox has its files but not its processes: its frozen VM had been "
              "stopped\n",
              stderr);
    return 0;
}

struct resume_options resume_options = {.order = {.cancel = -1, .start = start_paused}};

/* The caller's description lasts as long as the process. */
static void name_caller(void)
{
    if (!resume_options.order.by)
        resume_options.order.by = identity_describe();
}

int resume_find(struct sandbox_entry *entry, const char *word, struct error *err)
{
    const char *path = resume_options.policy_file;
    SCOPED_POLICY struct policy *policy = path ? policy_load(path, err) : NULL;

    name_caller();
    if ((path && !policy) || store_find(entry, word, err) < 0)
        return -1;
    return sandbox_check_policy(entry, policy, err);
}

int resume_wake(struct sandbox_entry *entry, const struct policy *policy, int cancel,
                struct error *err)
{
    static struct link hold = {.fd = -1};

    if (!saved_may_wake(entry))
        return 0;
    name_caller();
    const struct saved_order order = {
        .by = resume_options.order.by, .cancel = cancel, .start = start_paused};
    if (sandbox_check_policy(entry, policy, err) < 0)
        return -1;
    return saved_wake(entry, &order, &hold, err) < 0
               ? fail_within(err, "cannot wake the sandbox %s", entry->id)
               : 0;
}

int resume_copy(const struct sandbox_entry *entry, const struct origin_vm *origin,
                char id[SANDBOX_ID_SIZE], struct error *err)
{
    struct saved_order order = resume_options.order;

    order.lifetime = order.lifetime ? order.lifetime : saved_lifetime(entry);
    return start(origin, NULL, &order, id, err);
}

void resume_note_no_memory(const struct sandbox_entry *entry)
{
    if (!resume_options.order.disk_only)
        fprintf(stderr,
                "mayfly: copying its files but not its processes (--disk-only hides this): %s\n",
                entry->state == SANDBOX_PAUSED && !entry->is_frozen
                    ? "it is paused without its memory"
                    : "only the kvm engine can save memory");
}
