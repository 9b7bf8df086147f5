/* Sandboxes that the keys HOLDER and RIVAL open on verify's server, with the probe running in them.
 */
#pragma once

#include "vmm/verify/api.h"

/* The probe serves both, and the policy grants the first. */
#define GRANTED_PORT 3000
#define UNGRANTED_PORT 3001
/* In a guest. */
#define STORED_FOLDER "/opt/mayfly-verify/stored"
#define STORED_FILE STORED_FOLDER "/token"

/* The body of a request for a new sandbox. */
json_object *session_body(const struct verify_run *verify);
/* Creates a sandbox from `body`, which it takes, and starts the probe. The fixture's `answers` are
 * the sandbox's "id" and "task". */
MUST_CHECK int session_open(struct verify_run *verify, enum api_caller caller, json_object *body,
                            struct fixture *session, struct error *err);
/* Starts another probe, as after a pause. */
MUST_CHECK int session_start_probe(struct verify_run *verify, struct fixture *session,
                                   struct error *err);
/* Has the probe write a token to STORED_FILE, and sync it. */
MUST_CHECK int session_store(struct verify_run *verify, struct fixture *session,
                             const struct token *token, struct error *err);
MUST_CHECK int session_kill(struct verify_run *verify, enum api_caller caller, const char *id,
                            struct error *err);

/* HOLDER's sandbox, which serves the two ports and has stored verify->kept. */
MUST_CHECK struct fixture *fixture_session(struct verify_run *verify, struct error *err);
