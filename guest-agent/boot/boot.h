/* Sets up the system that a program expects in a container. The functions are in calling order. */
#pragma once

#include <stdbool.h>

#include "vmm/base/error.h"
#include "vmm/protocol/protocol.h"

#define GUEST_HOSTNAME "mayfly"

/* Makes the image the root, under a writable layer, with the usual mounts. Returns that layer:
 * overlayfs's upper folder, which starts empty. */
MUST_CHECK int boot_mount_root(struct error *err);
/* Whether a path, relative to the root, is a file that the agent lays over the image's. */
bool boot_supplies(const char *path);

/* Sets the host name, loopback, kernel settings and the limits that commands inherit. */
MUST_CHECK int boot_configure(struct error *err);

/* Reads the files that most commands need into the page cache, for clones. Runs none of them. */
void boot_warm(void);

/* Makes this guest differ from the other clones of its template: fresh randomness, and the time. */
MUST_CHECK int boot_greet(const struct hello *hello, struct error *err);
