/* Finds the cgroup that was delegated to the server. Nothing here changes a cgroup. */
#pragma once

#include <limits.h>
#include <stdbool.h>

#include "vmm/base/error.h"

/* The child that takes the root's own processes: a cgroup with controllers may have none. */
#define CGROUP_SERVER "server"

/*
 * `setting` is the value of --cgroup: a folder, "none", or "auto" (or NULL) for this process's own
 * cgroup, if systemd has marked that as delegated. Fails, with the reason, if there is none to use.
 */
MUST_CHECK int cgroup_root_find(const char *setting, char path[PATH_MAX], struct error *err);
/* Whether the setting names a folder, so that it is an error to have none. */
bool cgroup_root_is_required(const char *setting);
bool cgroup_root_has_controller(int root, const char *name);
