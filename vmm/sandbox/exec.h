/* For a request's `within`, see run.h. This is what `mayfly cp` needs besides. */
#pragma once

#include "vmm/sandbox/request.h"

/* Returns 1 if a guest path is a folder or a link to one, 0 if it is anything else, and fails with
 * ERROR_NOT_FOUND if it does not exist. The request must have `within`. */
MUST_CHECK int sandbox_is_folder(const struct sandbox_request *request, const char *path,
                                 struct error *err);

/* Fails, and records the denial, unless the caller's `policy` (or NULL) lets it use the entry. */
MUST_CHECK int sandbox_check_policy(struct sandbox_entry *entry, const struct policy *policy,
                                    struct error *err);
