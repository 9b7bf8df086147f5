/*
 * Reversible edits to the guest's trust stores.
 *
 * The files are really changed. A mount over one would keep it out of a built image, but then
 * update-ca-certificates could not replace it. Instead, all that is added is marked, and each file
 * is listed in a journal before it is touched. The journal is on the same disk, so a sandbox that
 * starts from a copy of that disk can undo the edits too.
 */
#pragma once

#include "guest-agent/egress/certificate.h"
#include "vmm/base/json.h"

#define TRUST_JOURNAL "/etc/.mayfly-trust"
/* A JSON file cannot have a marked part. One that starts like this is all ours. */
#define TRUST_JSON_START "{\"mayfly\": true, "

struct trust_edit {
    /* One of these: what to add to a text file or JSON file, or to a Java store. */
    const char *text;
    const struct certificates *certificates;
    bool creates;        /* the file and its folders, if they are missing */
    const char *removed; /* or instead of all those, a text to take out wherever it is */
};

/* Does nothing to a file that has the edit already, or that a program is writing. A store that
 * cannot be changed is left as it is. */
void trust_edit_apply(const char *path, const struct trust_edit *edit);

/* Restores each file's bytes and date, and removes what was created. */
MUST_CHECK int trust_edit_undo(struct error *err);

/* Maps the real path of each file in the journal to whether it was created. */
MUST_CHECK json_object *trust_edit_list(struct error *err);
/* Returns whether the file holds an edit, and then `out` is its content without that. */
bool trust_edit_read_original(const char *path, struct buffer *out);

/* Takes the CA, and whatever was added with it, out of the copies in `changes`, the root file
 * system's upper folder. Fails if it cannot be taken out of one. */
MUST_CHECK int trust_edit_clean_copies(int changes, const struct certificate *ca,
                                       struct error *err);
