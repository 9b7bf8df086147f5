/* Makes the guest's programs trust the sandbox's CA, and the host's roots that the image lacks. */
#pragma once

#include <stdbool.h>

#include "vmm/base/error.h"

/* Writes RELAY_BUNDLE, and adds to the trust stores. A child process adds to stores that come
 * later, and takes everything out again when the caller exits. The bundle starts with the sandbox's
 * CA, which the stores get only if the broker `intercepts` any TLS. */
MUST_CHECK int trust_install(const char *bundle, bool intercepts, struct error *err);

/* Takes out whatever this VM, or the one that its disk was copied from, has added, and waits until
 * that is done. `changes` is as for trust_edit_clean_copies(), or -1. */
MUST_CHECK int trust_withdraw(int changes, struct error *err);
