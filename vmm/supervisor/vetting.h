/*
 * Until it confines itself, a supervisor can do all that its user can. A confined server must not
 * be able to borrow that. So a supervisor that the server's spawner started checks what it is told,
 * and asks the spawner whether the operator has named each file and command in it.
 *
 * `spawner` is the socket to the spawner.
 */
#pragma once

#include "vmm/base/json.h"
#include "vmm/base/message.h"

/* For the "boot" request's `vm` and descriptors. */
MUST_CHECK int vet_vm(int spawner, json_object *vm, const struct message_fds *fds,
                      struct error *err);

/* For the "open" request. `plan` may be NULL, and `folder` -1. With a plan, it replaces the file
 * *environment with one that the spawner made. */
MUST_CHECK int vet_sandbox(int spawner, json_object *spec, json_object *plan, int folder,
                           int *environment, struct error *err);
