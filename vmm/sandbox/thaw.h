/* Admits the resume of a sandbox that is frozen in place. */
#pragma once

#include "vmm/sandbox/request.h"

/*
 * `request` is the one that would start it from its folder. Its supervisor still holds what its
 * earlier policy granted. So if the policy has changed, this fails unless the new one admits the
 * sandbox with the same grants. Nothing is started.
 */
MUST_CHECK int thaw_admit(const struct sandbox_request *request, struct error *err);
