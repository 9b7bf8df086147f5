/*
 * A domain's temporary folder. libvirt takes the kernel, the initramfs and a socket only by path.
 * QEMU may run as another user, so they cannot be in the state folder. They are removed once QEMU
 * has opened them.
 *
 * The system libvirt, as root, changes the owner of those paths when the domain starts and again
 * when it ends. No other user must be able to create them in between. So under that driver the
 * empty folder stays until the domain is known to have gone.
 *
 * The domain's UUID is derived from the folder's name.
 */
#pragma once

#include <stdbool.h>

#include "vmm/base/error.h"

/* Short enough for a socket's address. */
#define FOLDER_PATH_MAX 100
/* The prefix is followed by the supervisor's process id, a dash and random digits. */
#define FOLDER_PREFIX "mayfly-vm-"

#define FOLDER_KERNEL "kernel"
#define FOLDER_INITRAMFS "initramfs"
#define FOLDER_SOCKET "socket"

/* The parent of these folders: $MAYFLY_LIBVIRT_DIR, or /tmp. Not $TMPDIR, which is often closed to
 * other users. */
const char *folder_parent(void);
/* Generates a unique path for a folder, without creating it. */
MUST_CHECK int folder_name(char path[FOLDER_PATH_MAX], struct error *err);
/* Creates the folder. Returns a descriptor that keeps it locked until closed. */
MUST_CHECK int folder_make(const char *path, struct error *err);
/* These do nothing if the folder is missing, or belongs to another user. */
void folder_empty(const char *path);
void folder_remove(const char *path);

struct folder_uuid {
    char text[37];
};
struct folder_uuid folder_uuid(const char *path);

/* Finds this user's folders beside `path` that are not locked, because a supervisor and its helper
 * were killed together. Removes each one for which `end_domain` says that its domain has gone. */
void folder_sweep(const char *path, bool (*end_domain)(const char *folder, void *context),
                  void *context);
