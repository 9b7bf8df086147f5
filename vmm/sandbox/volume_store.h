/*
 * Volumes in the state folder, format 1. Each is a folder, volumes/OWNER/NAME, where OWNER is a
 * key's id, perhaps with "-" and more (see vmm/server/tenant.h), or "local". Here `key_id` is that
 * whole name.
 *
 *   volume.json  {version, id, name, key, key_id, size, created, token}. It never changes.
 *   disk         a sparse ext4 file system. The first supervisor to mount the volume formats it.
 *                From then on a guest has written it, and the host never reads it.
 *   user-ID      an empty file for each sandbox with a folder that has mounted it, or once did
 *
 * A writer holds an exclusive lock on the disk, and a reader a shared one. The lock belongs to the
 * descriptor that the monitor has, so it lasts exactly as long as a write is possible. A paused
 * sandbox has no process, and keeps its place by its user-ID file.
 */
#pragma once

#include "vmm/sandbox/store.h"

#define VOLUME_FOLDER "volumes"
#define VOLUME_SIZE_MIN (16 * MIB)
#define VOLUME_SIZE_MAX VM_DISK_MAX

/* The strings are borrowed from `record`. */
struct volume {
    int folder;
    json_object *record;
    const char *id;
    const char *name;
    const char *key_id; /* NULL if no key owns it */
    uint64_t size;
};
#define VOLUME_NONE ((struct volume){.folder = -1})
void volume_close(struct volume *volume);
#define SCOPED_VOLUME SCOPED(volume_close)

/* `key_id` may be NULL, and both may be any text from a client. Fails with ERROR_NOT_FOUND. One
 * that is damaged, or from a later release, fails with ERROR_NOT_SUPPORTED and is left as it is. */
MUST_CHECK int volume_open(struct volume *volume, const char *key_id, const char *name,
                           struct error *err);

/* {id, name, key, key_id, size, used, created, state, sandboxes}. `used` is what the host stores.
 */
json_object *volume_describe(const struct volume *volume);
/* Those of one key, or with `everyone` of all, by name. One that cannot be opened has only its name
 * and its key's id, and the state "unreadable". Without `with_users`, no sandbox is read, and
 * `state` and `sandboxes` are otherwise left out. */
MUST_CHECK json_object *volume_list(const char *key_id, bool everyone, bool with_users,
                                    struct error *err);
/* Maps each key's id to the bytes that its volumes take. */
json_object *volume_measure_keys(void);

/* Opens the session that has the volume mounted for writing, if it runs or wakes on use. False if
 * there is none. */
bool volume_find_writer(const struct volume *volume, struct sandbox_entry *writer);

struct volume_claim {
    bool read_only;
    const char *sandbox; /* the id of a sandbox that has a folder; otherwise NULL */
    bool is_brief;       /* a reader that a paused writer need not keep out */
};
/* For a supervisor: returns the disk, locked. Fails with ERROR_CONFLICT if it is in use. */
MUST_CHECK int volume_claim(const struct volume *volume, const struct volume_claim *claim,
                            struct error *err);

/* Call the rest under this lock, which closing the descriptor releases. */
MUST_CHECK int volume_lock_owner(const char *key_id, struct error *err);
/* `record` is borrowed, and gains its version. */
MUST_CHECK int volume_store_add(json_object *record, struct error *err);
/* Fails with ERROR_CONFLICT if the volume is in use. It need not be readable. */
MUST_CHECK int volume_store_check_unused(const char *key_id, const char *name, struct error *err);
MUST_CHECK int volume_store_delete(const char *key_id, const char *name, struct error *err);
