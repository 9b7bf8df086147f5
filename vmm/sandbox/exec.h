/* Commands and copies in a session that is open. Every failure is reported in the result, which
 * comes from sandbox_result_init() and gets the session's id. A request with a policy is denied
 * unless the session was created under that same file. */
#pragma once

#include "vmm/sandbox/result.h"
#include "vmm/sandbox/store.h"

/* Starts the request's command, with its env, user, workdir, timeout, streams and cancel. Returns
 * whether it is running. With `detach` it has no stdin, its output goes to the sandbox's log, and
 * it has no timeout unless one is given. Otherwise it is killed if this process ends. */
bool sandbox_exec_start(const struct sandbox_entry *entry, const struct sandbox_request *request,
                        bool detach, struct sandbox_result *result);
/* For a command that is running and not detached: moves its streams until it has ended. */
void sandbox_exec_finish(const struct sandbox_request *request, struct sandbox_result *result);

/* Copies the request's inputs in and its outputs out, with its `exclude`, `unopened` and `cancel`.
 * The policy that the session began with must grant the host's paths.
 * Relative guest paths start at the session's working folder. */
void sandbox_copy(const struct sandbox_entry *entry, const struct sandbox_request *request,
                  struct sandbox_result *result);

/* Returns 1 if a guest path is a folder or a link to one, 0 if it is anything else, and fails with
 * ERROR_NOT_FOUND if it does not exist. */
MUST_CHECK int sandbox_is_folder(const struct sandbox_entry *entry,
                                 const struct sandbox_request *request, const char *path,
                                 struct error *err);
