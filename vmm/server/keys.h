/* The file of API keys. It holds a hash of each, never the key. docs/serve.md has the format. */
#pragma once

#include <limits.h>

#include "vmm/server/tenant.h"

#define KEYS_VERSION 1
#define KEYS_MAX 10000

/* keys.json in the state folder. */
MUST_CHECK int keys_default_path(char path[PATH_MAX], struct error *err);

/* Returns the array of keys, every one checked. Fails with ERROR_BAD_KEYS. */
MUST_CHECK json_object *keys_read(const char *path, struct error *err);
/* Checks one key, and fills in all of `tenant` but its policy, `approves` and `holders`. */
MUST_CHECK int key_parse(json_object *key, struct tenant *tenant, struct error *err);
/* The keys as people may see them: without their hashes. */
MUST_CHECK json_object *keys_list(const char *path, struct error *err);

/* An object with a flag for the path of each policy that one of `keys` names. */
json_object *keys_list_policies(json_object *keys);

/* What is left NULL or 0 is left out. */
struct key_settings {
    const char *name;
    const char *policy; /* an absolute path */
    struct quotas quotas;
    int64_t expires;       /* a calendar time */
    json_object *approves; /* an array of names; borrowed */
    bool admin;
};
/* The settings as a key's entry has them. */
json_object *key_describe(const struct key_settings *settings);

/* The functions below change the file atomically, under a lock. They return the key's entry, as
 * keys_list() has it. */

/* A missing file is made. Fails with ERROR_CONFLICT if the name is in use. */
MUST_CHECK json_object *keys_add(const char *path, const struct key_settings *settings,
                                 struct buffer *secret, struct error *err);
MUST_CHECK json_object *keys_revoke(const char *path, const char *name, struct error *err);

/* For the spawner, while the server holds the lock: replaces the keys with those in the file
 * `draft`. A policy can name commands, so this refuses one that the file does not name already. */
MUST_CHECK int keys_save_for_server(const char *path, int draft, struct error *err);
