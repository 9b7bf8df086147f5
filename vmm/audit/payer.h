/* Lets a server charge the log's growth to whoever causes it. The payer is set for a thread, so it
 * covers all that a request does. A thread that has set none is neither charged nor refused. */
#pragma once

#include "vmm/base/error.h"

struct audit_payer {
    void *account;
    void (*charge)(void *account, uint64_t size);
    int (*admit)(void *account, struct error *err); /* NULL if this thread is never refused */
};

void audit_payer_set(struct audit_payer payer);

/* Call before work that will be recorded. Fails if the payer may add nothing to the log now. */
MUST_CHECK int audit_payer_admit(struct error *err);
/* `size` is in bytes of the log. */
void audit_payer_charge(uint64_t size);
