/* Users and groups, from the image's /etc/passwd and /etc/group. */
#pragma once

#include <limits.h>
#include <sys/types.h>

#include "vmm/base/json.h"

#define ACCOUNT_GROUPS_MAX 256

struct account {
    uid_t uid;
    gid_t gid;
    gid_t groups[ACCOUNT_GROUPS_MAX];
    size_t group_count;
    char home[PATH_MAX];
};

/*
 * `spec` is USER[:GROUP], as names or numbers. As in container runtimes, a number needs no entry
 * (its group is then 0 and its home "/"), and naming a group drops the supplementary ones.
 * An unknown name is ERROR_BAD_USER.
 */
MUST_CHECK int account_find(const char *spec, struct account *account, struct error *err);

/* The account that a request's `user` and `user_optional` name. */
MUST_CHECK int account_of_request(json_object *request, struct account *account, struct error *err);

/* Makes a path absolute. One that is relative, or starts with "~/", starts at the home. False if
 * the result does not fit. */
MUST_CHECK bool account_resolve(const struct account *account, const char *path,
                                char absolute[PATH_MAX]);

/* The name, or else the number. The text lasts until the function's next call. */
const char *account_user_name(uid_t uid);
const char *account_group_name(gid_t gid);

/* Makes the missing folders of an absolute path, for the account. Fails with errno. */
MUST_CHECK int account_make_folders(const struct account *account, const char *path);
