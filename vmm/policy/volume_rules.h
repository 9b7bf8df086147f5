/* What a request and a policy say about volumes. */
#pragma once

#include "vmm/policy/policy.h"

#define VOLUME_NAME_MAX 64
/* For an import or an export, whatever the policy gives to commands. */
#define VOLUME_HELPER_TIMEOUT (21600 * SECOND)

/* NAME:GUEST[:ro], taken apart. */
struct volume_mount {
    char name[VOLUME_NAME_MAX + 1];
    char path[PATH_MAX]; /* absolute and folded */
    bool read_only;
};

/* These fail with ERROR_BAD_USAGE. A name is safe to use as a file's. */
MUST_CHECK int volume_check_name(const char *name, struct error *err);
MUST_CHECK int volume_mount_parse(const char *text, struct volume_mount *mount, struct error *err);

struct decision;
/* Adds a grant to `decision`, or turns it into a denial and returns false. */
bool volume_rules_decide(const struct policy *policy, const char *name, bool writes,
                         struct decision *decision);
