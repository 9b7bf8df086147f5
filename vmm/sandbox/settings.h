/*
 * The part of a session's request that a resume or a fork repeats, as the spec's "settings". It is
 * what was asked for, not what was granted: each start is admitted afresh. Variables are left out,
 * since the snapshot has them.
 */
#pragma once

#include "vmm/sandbox/request.h"

json_object *settings_save(const struct sandbox_request *request);

/* Makes `request` ask for a session like the one that `origin` was saved from. It then borrows from
 * `origin`, and settings_free() must follow. `resumes` is as in request.h, and is NULL for a copy.
 */
void settings_load(struct sandbox_request *request, const struct origin_vm *origin,
                   struct sandbox_entry *resumes);
void settings_free(struct sandbox_request *request);

/* For a request of the caller's own that starts from a named snapshot. It takes only the VM, and
 * the defaults for its user and working folder. Fails if the request describes another VM. */
MUST_CHECK int settings_start_from(struct sandbox_request *request, const struct origin_vm *origin,
                                   struct error *err);
