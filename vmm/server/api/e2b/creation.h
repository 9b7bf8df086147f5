/*
 * Turns a request to create, resume or fork a sandbox into a session's start.
 *
 * What E2B's API knows of a sandbox is in the session's note:
 *
 *   config   the body that created it, without its variables
 *   serial   rises with each sandbox and snapshot, and says nothing of other tenants
 *   index    {access_token, traffic_token}, or for a snapshot that has a name, {snapshot_name}
 */
#pragma once

#include "vmm/server/front.h"
#include "vmm/server/sessions.h"

/* A "snapshot_name" is made of its key's id and its own name. */
#define SNAPSHOT_NAME_FORMAT "%s/%s"

/* All zeros is an empty one. */
struct creation {
    struct session_start start;

    /* Storage that `start` borrows. */
    json_object *note;
    json_object *variables;
    const char **env;
    const char **allow;
};
void creation_free(struct creation *creation);
#define SCOPED_CREATION SCOPED(creation_free)

/* Copies `config`. What mayfly cannot do fails with ERROR_NOT_SUPPORTED, and is never ignored. With
 * an `origin`, which is borrowed, the sandbox starts from that, whatever its template. */
MUST_CHECK int creation_read(struct creation *creation, const struct http_call *call,
                             json_object *config, const struct origin_vm *origin,
                             struct error *err);
/* A note with a copy of `config`, and no index. */
json_object *creation_new_note(const struct tenant *tenant, json_object *config);
/* The config from a session's note, for the caller to release. */
MUST_CHECK json_object *creation_stored_config(const struct session *session, struct error *err);

/* A body's `timeout`; E2B's default if it has none. */
MUST_CHECK int creation_timeout(json_object *body, int64_t *timeout, struct error *err);
/* Refuses a flag that says to leave the memory out of a snapshot. */
MUST_CHECK int creation_check_memory(json_object *body, const char *key, struct error *err);
