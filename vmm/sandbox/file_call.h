/* The client's end of a file call in a session: see "file" in control.h, and FRAME_FILE in
 * vmm/protocol/protocol.h. Only one thread at a time may use a call. */
#pragma once

#include <sys/types.h>

#include "vmm/sandbox/client.h"

struct file_call {
    struct link link;
    bool is_watch;
    bool is_write;
    json_object *item; /* holds the text of the last one */
};
#define FILE_CALL_NONE ((struct file_call){.link.fd = -1})

/* What the guest claims about a file, checked for range. The text lasts until the next item. */
struct file_entry {
    const char *path;
    const char *owner;
    const char *group;
    const char *target; /* NULL unless it is a link */
    mode_t mode;
    bool is_folder; /* or a link to one */
    int64_t size;
    int64_t seconds; /* from the year 1 to 9999 */
    int64_t nanoseconds;
    json_object *metadata; /* may be NULL */
};

struct file_item {
    bool has_entry; /* always true, except in a watch */
    struct file_entry entry;
    const char *name;   /* in a watch: relative to the watched folder */
    const char *change; /* "create", "write", "remove", "rename" or "chmod" */
};

/* Takes `arguments`, which may be NULL. `user` is as for a command. A watch is in place when this
 * returns. Any other call reports a refusal at its next step. Close the call even if this fails. */
MUST_CHECK int file_call_open(struct file_call *file, const struct sandbox_client *client,
                              const char *call, const char *path, const char *user,
                              json_object *arguments, struct error *err);
void file_call_close(struct file_call *file);
#define SCOPED_FILE_CALL SCOPED(file_call_close)

/* Returns 1 with the next item, or 0 when the call has succeeded. In a watch, 0 means that all the
 * changes before file_call_sync() have been returned. */
MUST_CHECK int file_call_next(struct file_call *file, struct file_item *item, struct error *err);
/* For a call that answers with one entry, or with none if `entry` is NULL. Ends a write. */
MUST_CHECK int file_call_finish(struct file_call *file, struct file_entry *entry,
                                struct error *err);

/* Call after a read's entry. Returns the size of the next chunk, or 0 at the end. *data lasts until
 * the next call. */
MUST_CHECK ssize_t file_call_read(struct file_call *file, const char **data, struct error *err);
/* At most FRAME_DATA_MAX bytes. */
MUST_CHECK int file_call_write(struct file_call *file, const void *data, size_t size,
                               struct error *err);

/* For a watch. Returns 1 when there is something for file_call_next(), or 0 at the deadline. */
MUST_CHECK int file_call_await(struct file_call *file, int64_t deadline, struct error *err);
void file_call_sync(struct file_call *file);
