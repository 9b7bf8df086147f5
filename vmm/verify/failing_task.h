/*
 * The failing fixture: one run for the checks that need more secrets or outputs than the main
 * fixture has. It makes a request with each kind of secret, leaves symlinks and a report file, and
 * exits with 1.
 *
 * Its `answers` are the probe's, and also:
 *   "heard"   the mock upstream's record of each request, in the order of enum failing_request
 *   "daemon"  whether the daemon that its from_command started outlived the run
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
#define EARLIER_REPORT GRANTED "/report" /* an --out target; starts with the allowed token */
#define RETURNED_LINKS GRANTED "/links"  /* "inside", "absolute" and "relative" */

MUST_CHECK struct fixture *fixture_failing(struct verify_run *verify, struct error *err);
