/* Writes the audit log. Any number of processes may do so at once; a thread needs its own handle.
 */
#pragma once

#include <limits.h>

#include "vmm/audit/seal.h"
#include "vmm/base/json.h"

#define AUDIT_ROTATE_SIZE_DEFAULT (16 * MIB)
#define AUDIT_LINE_MAX (256 * MIB)

struct audit_settings {
    const char *path;     /* NULL for audit.jsonl in the state folder */
    const char *key_file; /* NULL for a plain hash chain */
    uint64_t rotate_size; /* 0 for the default */
    int64_t retention;    /* how long this writer's records are kept; 0 for ever */
    /* Set if the operator asks that `retention` also apply to records that were to be kept for
     * ever. */
    bool expire_unlimited;
};

struct audit {
    int fd;
    char path[PATH_MAX];
    char head_path[PATH_MAX];
    struct audit_settings settings;
    struct seal_key key;
    struct buffer queue; /* the members of each event that waits to be written, a line each */
    struct seal flushed; /* the last record that this handle wrote to the file now open */
    bool began_file;     /* this handle wrote a file's first record, so the folder needs a sync */
    bool rotated;
};
#define AUDIT_NONE ((struct audit){.fd = -1})

/* Parses a duration above 0. Refuses a bare number or "m" alone, which are likely mistakes. */
MUST_CHECK int audit_parse_retention(const char *text, int64_t *retention, struct error *err);

/* Writes the path of the log that `settings` name. */
MUST_CHECK int audit_locate(const struct audit_settings *settings, char path[PATH_MAX],
                            struct error *err);

MUST_CHECK int audit_open(struct audit *log, const struct audit_settings *settings,
                          struct error *err);
/* If this handle rotated the log, closing it compresses and expires the older files. That work is
 * left for the next rotation if it fails. */
void audit_close(struct audit *log);
#define SCOPED_AUDIT SCOPED(audit_close)

/* Queues an event with the members of two objects, which are borrowed and may be NULL.
 * What is too large is cut: see bounds.h. */
MUST_CHECK int audit_add(struct audit *log, const char *event, json_object *context,
                         json_object *details, struct error *err);
/* Appends all the queued events or none, at a cost that does not grow with the log. */
MUST_CHECK int audit_flush(struct audit *log, struct error *err);
/* Waits until what was flushed is on disk. */
MUST_CHECK int audit_sync(struct audit *log, struct error *err);

/* Rotates, compresses and expires now. */
MUST_CHECK int audit_rotate(struct audit *log, struct error *err);
