/* File calls in a session: see FRAME_FILE in vmm/protocol/protocol.h. Only one thread at a time may
 * use a session_file. */
#pragma once

#include <sys/types.h>

#include "vmm/supervisor/session.h"

/* Further calls wait for their turn, and further watches are refused. */
#define SESSION_CALLS_MAX 32
#define SESSION_WATCHES_MAX 32

struct session_file;

/* Untrusted values from the guest, checked for range. The text is valid UTF-8, and lasts until the
 * next item. */
struct session_entry {
    const char *path;
    const char *owner;
    const char *group;
    const char *target; /* NULL unless it is a link */
    mode_t mode;
    bool is_folder; /* or a link to one */
    int64_t size;
    int64_t seconds; /* from the year 1 to 9999 */
    int64_t nanoseconds;
    json_object *metadata; /* of strings */
};

struct session_item {
    bool has_entry; /* always true, except in a watch */
    struct session_entry entry;
    const char *name;   /* in a watch: relative to the watched folder */
    const char *change; /* "create", "write", "remove", "rename" or "chmod" */
};

/* Records the call, and sends it. Takes `arguments`, which may be NULL. `user` is as for a command.
 * A watch is in place when this returns. */
MUST_CHECK struct session_file *session_file_open(struct session *session, const char *call,
                                                  const char *path, const char *user,
                                                  json_object *arguments, struct error *err);
void session_file_close(struct session_file **file);
#define SCOPED_SESSION_FILE SCOPED(session_file_close)

/* Returns 1 with the next item, or 0 when the call has succeeded. In a watch, 0 means that all the
 * changes before session_file_sync() have been returned. */
MUST_CHECK int session_file_next(struct session_file *file, struct session_item *item,
                                 struct error *err);
/* For a call that answers with one entry, or with none if `entry` is NULL. Ends a write. */
MUST_CHECK int session_file_finish(struct session_file *file, struct session_entry *entry,
                                   struct error *err);

/* Call after a read's entry. Returns the size of the next chunk, or 0 at the end. *data lasts until
 * the next call. */
MUST_CHECK ssize_t session_file_read(struct session_file *file, const char **data,
                                     struct error *err);
MUST_CHECK int session_file_write(struct session_file *file, const void *data, size_t size,
                                  struct error *err);

/* For a watch. Returns 1 when there is something for session_file_next(), or 0 at the deadline.
 * Fails with ERROR_INTERRUPTED when `cancel` (or -1) becomes readable. */
MUST_CHECK int session_file_await(struct session_file *file, int cancel, int64_t deadline,
                                  struct error *err);
MUST_CHECK int session_file_sync(struct session_file *file, struct error *err);
