/* What each task has called, kept in the state folder. */
#pragma once

#include "vmm/base/clock.h"
#include "vmm/base/json.h"
#include "vmm/base/sha256.h"

#define HISTORY_VERSION 1
#define HISTORY_FOLDER "tasks" /* in the state folder */
#define HISTORY_EXPIRY_DEFAULT (7 * 86400 * SECOND)

/* One task's calls, as seen at `now`. With no `calls` it is empty. */
struct history {
    json_object *calls;  /* by name: {"count", "recent": [milliseconds since 1970, ...]} */
    int64_t now;         /* wall-clock time */
    json_object *latest; /* by id, oldest first: see history_note() */
    int64_t expires;

    int folder;
    int lock;
    const char *task;
    const char *owner; /* set before it is opened: the id of an API key, or NULL */
    const char *owner_name;
    struct sha256_digest file;
};
#define HISTORY_NONE ((struct history){.folder = -1, .lock = -1})

/* These look only at memory. `name` is a tool's, or POLICY_RUN; "*" counts every call. */
uint64_t history_calls(const struct history *history, const char *name);
uint64_t history_calls_last_minute(const struct history *history, const char *name);
void history_add(struct history *history, const char *name);
/* After history_add(): keeps an object, which it takes, under the call's id. Only the latest few
 * hundred are kept. */
void history_note(struct history *history, const char *id, json_object *note);
/* Takes back a call that has a note. */
void history_withdraw(struct history *history, const char *name, const char *id);

/* Locks a task's history until history_close(), and reads it. A history that cannot be read is an
 * error, and is never treated as empty. `task` is borrowed. */
MUST_CHECK int history_open(struct history *history, const char *task, struct error *err);
/* Puts it on disk, to be kept for at least `lifetime` from now. */
MUST_CHECK int history_save(struct history *history, int64_t lifetime, struct error *err);
void history_close(struct history *history);
#define SCOPED_HISTORY SCOPED(history_close)

/* Each history that is valid and has not expired, sorted by task: {"task", "key", "key_id",
 * "expires", "calls": {NAME: COUNT}}. A history that does not record its API key has "?" as its
 * "key". */
MUST_CHECK json_object *history_list(struct error *err);
/* Locks a task's history, even a damaged one, and describes it as history_list() does. `key` is an
 * API key's name or id. If it is NULL, the history that belongs to no key is chosen, or else the
 * only one with that id. Fails with ERROR_NOT_FOUND or ERROR_BAD_USAGE if there is not exactly one.
 */
MUST_CHECK json_object *history_find(struct history *history, const char *task, const char *key,
                                     struct error *err);
/* Deletes a history that is locked. */
MUST_CHECK int history_remove(const struct history *history, struct error *err);
