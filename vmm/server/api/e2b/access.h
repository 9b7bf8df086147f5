/* Finds the sandbox that a data-plane request is for, and checks the request's credential. */
#pragma once

#include "vmm/server/front.h"
#include "vmm/server/sessions.h"

#define ENVD_PORT "49983"
#define INTERPRETER_PORT "49999"

/*
 * Authenticates by the sandbox's access token or, on the interpreter's port, its traffic token.
 * Fails with ERROR_SESSION_ENDED, ERROR_UNAUTHORIZED, or ERROR_NOT_SUPPORTED if it names another
 * port.
 */
MUST_CHECK int access_by_token(struct http_call *call, const char *port, struct session *session,
                               struct error *err);
/* For /files: by a token as above, or else by a signature for `operation`, "read" or "write". */
MUST_CHECK int access_to_file(struct http_call *call, const char *operation,
                              struct session *session, struct error *err);

/* Reaches the session's supervisor. Its waits end when the request's client leaves. */
#define ACCESS_CLIENT(session, x) (&CLIENT_OF(&(session)->entry, exchange_gone(x)))

/* Sets *user to the name in "Authorization: Basic", for the caller to free; NULL if there is none.
 */
MUST_CHECK int access_user(const struct exchange *x, char **user, struct error *err);
