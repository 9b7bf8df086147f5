/* The host's connections to the agent in one VM. */
#pragma once

#include "vmm/engine/engine.h"
#include "vmm/protocol/link.h"

struct guest {
    struct vm *vm; /* borrowed */
    struct link control;
    bool builds; /* set before guest_open() for an image build */
    bool confirmed;
    bool command_started; /* once set, the command may control all that the guest sends */
};
#define GUEST_NONE ((struct guest){.control = {.fd = -1}})

/* Connects, unless that was done, and queues fresh entropy and the time. `guest` starts as
 * GUEST_NONE. `cancel` (or -1) ends every later wait. */
MUST_CHECK int guest_open(struct guest *guest, struct vm *vm, int cancel, struct error *err);
void guest_close(struct guest *guest);
#define SCOPED_GUEST SCOPED(guest_close)

/* Sends what is queued, and waits until the agent has applied the entropy and the time. The agent
 * starts nothing before that, so a request may be queued first to save a round trip. */
MUST_CHECK int guest_confirm(struct guest *guest, struct error *err);

/* Opens a connection for one transfer, with its request queued. The caller closes `link`. */
MUST_CHECK int guest_dial(struct guest *guest, struct link *link, uint32_t type,
                          json_object *request, struct error *err);

/* Call before saving the VM. Sends what is queued, and reads until the agent acknowledges the
 * detach. `take` gets each other frame; if it is NULL, they are dropped. */
MUST_CHECK int guest_detach(struct guest *guest,
                            int (*take)(void *context, const struct frame *frame,
                                        struct error *err),
                            void *context, struct error *err);

/* Whether `err` says that the guest has gone, or has gone silent. */
bool guest_is_lost(const struct error *err);
/* If guest_is_lost(err) and the VM has stopped, replaces `err` with the reason that it stopped. */
void guest_explain(struct guest *guest, struct error *err);
