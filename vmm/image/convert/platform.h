/* Which images this host's guests can run. */
#pragma once

#include "vmm/base/json.h"
#include "vmm/image/convert/rootfs.h"

/* Ranks a platform: an object with "os", "architecture" and "variant", or NULL. Returns 0 if it
 * cannot run here, and otherwise a higher number for a better fit. */
int platform_rank(json_object *platform);
/* The host's, such as "amd64". */
const char *platform_architecture(void);
/* Appends "linux/arm/v7" to a list. */
void platform_describe(struct buffer *list, json_object *platform);
/* Fails with ERROR_WRONG_ARCHITECTURE. */
MUST_CHECK int platform_refuse(const char *list, struct error *err);
/* Checks the architecture of a tree that has no config, by the ELF header of its /bin/sh, if
 * any. */
MUST_CHECK int platform_check_tree(struct rootfs *tree, struct error *err);
