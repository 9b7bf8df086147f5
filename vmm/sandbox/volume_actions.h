/*
 * What every front end does to volumes, under a policy and on the record. A `caller` is a request
 * with only its policy, key, `volume_owner` and audit log set.
 *
 * The host never reads a volume's disk. Whatever reads or writes its files is a helper: an ordinary
 * run of the default image, with the volume mounted, no egress, and a command of ours.
 */
#pragma once

#include "vmm/policy/volume_rules.h"
#include "vmm/sandbox/result.h"
#include "vmm/sandbox/volume_store.h"

/* `id` is new. A `size` of 0 is the default. Fails with ERROR_EXISTS or ERROR_QUOTA_EXCEEDED. */
MUST_CHECK int volume_create(const struct sandbox_request *caller, const char *id, const char *name,
                             uint64_t size, struct error *err);
/* Fails with ERROR_CONFLICT if it is in use. */
MUST_CHECK int volume_remove(const struct sandbox_request *caller, const char *name,
                             struct error *err);
/* Asks the policy, and writes a "volume" event, with the refusal if there is one. `path` may be
 * NULL. */
MUST_CHECK int volume_admit(const struct sandbox_request *caller, const struct volume *volume,
                            const char *action, const char *path, bool writes, struct error *err);
/* Asks the policy, which may be NULL, and records nothing. */
MUST_CHECK int volume_decide(const struct policy *policy, const char *name, bool writes,
                             struct error *err);
/* Records the refusal in `err` of an action on a volume that need not exist, and fails. */
MUST_CHECK int volume_refuse(const struct sandbox_request *caller, const char *action,
                             const char *name, const char *path, struct error *err);

enum volume_job {
    VOLUME_EXPORT,      /* writes a tar archive to stdout */
    VOLUME_EXPORT_GZIP, /* the same, compressed */
    VOLUME_IMPORT,      /* fills an empty volume from a tar archive on stdin */
    VOLUME_REPLACE,     /* the same, in place of what it holds */
    VOLUME_READ,        /* these two only mount it, for volume_file.h */
    VOLUME_WRITE,
};
static inline bool volume_job_writes(enum volume_job job)
{
    return job == VOLUME_IMPORT || job == VOLUME_REPLACE || job == VOLUME_WRITE;
}

/* Storage that a helper's request borrows. */
struct volume_helper {
    char mount[VOLUME_NAME_MAX + 16];
    const char *mounts[2];
    const char *command[6];
};
/* Turns a caller into the request for a helper. Leave its stderr to be captured. */
void volume_helper_prepare(struct volume_helper *helper, struct sandbox_request *request,
                           const struct volume *volume, enum volume_job job);
/* Fails with the reason, unless the helper did its job. */
MUST_CHECK int volume_helper_check(const struct sandbox_result *result, struct error *err);
