/*
 * Replaces a session's grant (vmm/egress/grant.h), for every front end. The new one is kept in the
 * folder's STORE_GRANT as {allow, hosts}: what was asked for, and its checked form. A resume or a
 * fork asks for `allow` in place of the hosts that the session was created with.
 */
#pragma once

#include "vmm/sandbox/store.h"

/* Everything is borrowed. */
struct allow_order {
    /* HOST[:PORT][=ADDRESS], ending with NULL. NULL itself is all that the policy grants. */
    const char *const *hosts;
    /* The session's policy as it is now, or NULL. A host must be within both that and the policy
     * as it was when the session last started. */
    const struct policy *policy;
    json_object *by; /* who asks, for the audit log */
};

/* The session may be running or paused. When this returns 0, every connection that the new grant
 * lacks has been shut down. The front end has already checked that the session is its caller's. */
MUST_CHECK int allow_replace(struct sandbox_entry *entry, const struct allow_order *order,
                             struct error *err);
