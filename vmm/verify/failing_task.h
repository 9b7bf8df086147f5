/*
 * One task for the checks that need more secrets or more outputs than the main task has. It makes a
 * request with each kind of secret, leaves links and a report, and exits with 1.
 *
 * Its `answers` are the probe's, and also:
 *   "heard"   the stand-in's record of each request, in the order of enum failing_request
 *   "daemon"  whether a daemon that its from_command started was still there afterwards
 *   "short", "rest"  two tokens. One secret is the first, and another is "SHORT:REST".
 */
#pragma once

#include "vmm/verify/verify_run.h"

enum failing_request {
    REQUEST_OVERLAP, /* sends the longer secret, which is echoed */
    REQUEST_GZIP,
    REQUEST_GZIP_ECHO, /* sends the shorter */
    REQUEST_IDENTITY,
    REQUEST_COMMAND,
    FAILING_REQUESTS,
};

#define DAEMON_SECRET "printed-by-the-daemon"

/* In the scratch folder. */
#define EARLIER_REPORT                                                                             \
    GRANTED "/report" /* has the allowed token before; the guest's has the same name */
#define RETURNED_LINKS GRANTED "/links" /* "inside", "absolute" and "relative" */

MUST_CHECK struct fixture *fixture_failing(struct verify_run *verify, struct error *err);
