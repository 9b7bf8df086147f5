/*
 * Lets one caller at a time build a template, across threads and processes.
 *
 * The locks are on bytes of the templates folder, and are released when `folder` closes. So if a
 * builder is killed, a waiter takes over. A file named NAME.SUFFIX belongs to the holder of NAME's
 * lock. Those that a killed holder left are removed when any of the locks is next taken.
 */
#pragma once

#include "vmm/base/error.h"

/* Waits while another caller builds `name`, which ends in 15 hex digits. Each build has a deadline.
 * If that build fails, so does this, with the same error. */
MUST_CHECK int template_lock(int folder, const char *name, struct error *err);
/* Passes the holder's failure to the callers that are waiting now. A later caller builds again. */
void template_share_failure(int folder, const char *name, const struct error *failure);
