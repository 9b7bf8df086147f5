/*
 * The spec: all that admission decided about one sandbox, as plain JSON. It holds no secret and no
 * variable's value. The supervisor enforces it, and needs no policy.
 *
 *   version, id, name, session, created
 *   key, key_id, task   its owner
 *   context     the members that all its audit records share
 *   audit       {path, key_file, rotate_size, retention, full_input, full_output}
 *   vm          {engine, connect, memory, disk, cpus, image_digest, cold, allow_weak_jail,
 *               can_save, warm_up}. A pooled VM is used only for an equal one.
 *   jail        the layers without which it must not run, as bits of enum jail_layer
 *   builds      its changes become an image
 *   image, user, workdir, make_workdir
 *   image_record   a session's
 *   volumes     see volume_mounts.h; absent for none. `volume_helper`: see volume_actions.h.
 *   secrets     a session's NAME@HOST requests, so that no later --env-file passes $NAME in
 *   egress      a session's: the rules that bound its grant (vmm/egress/grant.h)
 *   egress_digests   a session's: see egress_plan_digests()
 *   timeout     of a run's command; for a session, its lifetime. Absent for none.
 *   expires_in  a session's first timeout, within its lifetime
 *   lifetime    the same, but not shortened by a wake: the default for a resume or a fork
 *   idle        how long a session may be unused before it pauses; 0 for ever
 *   settings    what a resume or a fork asks for again: see settings.h
 *   cpu_time    0 for no limit
 *   publish, ports   see publish.h
 *   policy      a session's: see vmm/policy/excerpt.h
 *   snapshots   {max, max_size, lifetime, at_expiry}, each absent if there is no such limit; or
 *               {refused: {code, message}}
 *   snapshot, source, for_fork   of a snapshot: true, the sandbox that was saved, and whether it is
 *               only to fork
 *   brought_image   it was imported with an image that this host lacked
 *
 * Times are nanoseconds, and sizes bytes.
 */
#pragma once

#include "vmm/audit/audit.h"
#include "vmm/sandbox/request.h"

#define SPEC_VERSION 1

struct sandbox;

/* For a sandbox that has been admitted. */
MUST_CHECK json_object *spec_new(const struct sandbox *sandbox, struct error *err);

/* The "vm" member. Reads the request's policy, VM size and flags. */
json_object *spec_vm(const struct sandbox_request *request, const struct engine *engine,
                     const struct image *image);

/* The "image_record" member: a copy of the record, less the large parts that only builds need. */
json_object *spec_image_record(const struct image *image);

/* Fails with ERROR_DENIED unless the policy grants snapshots. */
MUST_CHECK int spec_check_saving(const struct policy *policy, struct error *err);

/* A member that is absent is 0, or for spec_span(), NO_DEADLINE. */
int64_t spec_number(json_object *object, const char *key);
int64_t spec_span(json_object *object, const char *key);
json_object *spec_part(json_object *spec, const char *key);
struct vm_size spec_vm_size(json_object *vm);

/* Opens the sandbox's audit log. `log` borrows from `spec`. */
MUST_CHECK int spec_open_log(json_object *spec, struct audit *log, struct error *err);
/* Writes one of the sandbox's events. Takes `details`, which may be NULL. */
MUST_CHECK int spec_record(json_object *spec, struct audit *log, const char *event,
                           json_object *details, struct error *err);
