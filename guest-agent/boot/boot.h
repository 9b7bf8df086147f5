/* Sets up the system that a program expects in a container. The functions are in calling order. */
#pragma once

#include <stdbool.h>

#include "vmm/base/error.h"
#include "vmm/protocol/protocol.h"

#define GUEST_HOSTNAME "mayfly"
/* The kernel's modules, laid out as /lib/modules/RELEASE usually is. */
#define GUEST_MODULES "/dev/.modules"

/* Makes the image the root, under a writable layer, with the usual mounts. Returns that layer:
 * overlayfs's upper folder, which starts empty. */
MUST_CHECK int boot_mount_root(struct error *err);
/* Mounts the image, read-only, on the new folder /image. Returns the folders that hold its layers,
 * as overlayfs's `lowerdir` lists them. The caller frees that. Call it when /dev is mounted. */
MUST_CHECK char *image_mount(struct error *err);
/* Whether a path, relative to the root, is a file that the agent lays over the image's. */
bool boot_supplies(const char *path);
/* Whether it is a folder that is there only to hold such files. */
bool boot_supplies_folder(const char *path);

/* Sets the host name, kernel settings and the limits that commands inherit. */
MUST_CHECK int boot_configure(struct error *err);

/* Reads the files that most commands need into the page cache, for clones. Runs none of them. */
void boot_warm(void);

/* Makes this guest differ from the other clones of its template: fresh randomness, and the time. */
MUST_CHECK int boot_greet(const struct hello *hello, struct error *err);

/* Covers /var/lib with a folder of the scratch disk, unless the image has no ordinary one.
 * That is decided when the disk `is_new`, and later boots from the disk keep the decision. */
MUST_CHECK int var_lib_mount(int scratch, bool is_new, struct error *err);
/* Undoes that before any command runs, so that the root's upper folder gets every change. */
MUST_CHECK int var_lib_unmount(struct error *err);

/* Makes the device files whose drivers are modules. Call with a umask of 0. */
MUST_CHECK int modules_make_devices(struct error *err);
/* Loads the modules that have this name or alias, and what they need. Returns how many have it. */
MUST_CHECK int modules_load(const char *name, struct error *err);
