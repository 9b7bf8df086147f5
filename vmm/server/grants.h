/*
 * What the operator's options and policies name outside the server's own folders. The spawner does
 * nothing for the server that is not granted here. Grants are never withdrawn, since a sandbox
 * keeps the policy that it started under. Any thread may call these functions.
 */
#pragma once

#include "vmm/server/tenant.h"

/* The folders in the state folder that the server writes by itself. Ends with NULL. */
extern const char *const server_folders[];

enum grant {
    GRANT_READ,  /* a file, or a folder with all that is in it */
    GRANT_WRITE, /* a file, with its rotated copies */
    GRANT_KEYS,  /* the file of keys, to read */
    GRANT_LIST,  /* the folder of one of those two */
    GRANT_IMAGE, /* like GRANT_READ, and it may be linked into a sandbox's folder */
    GRANT_KINDS,
};

/* Does nothing for NULL. A link along the path may later be pointed elsewhere: the grant follows.
 */
void grants_add_path(enum grant kind, const char *path);
/* Refuses a policy that the server could have written, since a policy can name commands. */
MUST_CHECK int grants_add_policy(const struct policy *policy, struct error *err);
/* Loads a policy and adds it, if `sources` or their file of keys name this path. Only the operator
 * can put a path there: see keys_save_for_server(). */
MUST_CHECK int grants_load_policy(const struct key_sources *sources, const char *path,
                                  struct error *err);
/* For a sandbox that another process started: adds its log and key, if that key sealed that log. */
MUST_CHECK int grants_adopt_log(const char *path, const char *key_file, struct error *err);

/* False unless `path` is absolute and has no link in it. */
bool grants_allow_path(enum grant kind, const char *path);
/* The same, for a grant of any kind. */
bool grants_allow_reading(const char *path);
/* Whether `path` is such a path, and is within one of server_folders. */
bool grants_is_server_path(const char *path);
/* `source` is a member of an egress plan's "sources". */
bool grants_allow_secret(json_object *source);
bool grants_allow_pull(const char *image);
/* Returns [folder, program, arguments...] for a hook_digest(), or NULL. */
json_object *grants_find_hook(const char *digest);

/* Returns an array of the paths of one kind, as they were named. */
json_object *grants_list_paths(enum grant kind);
