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
bool key_is_name(const char *name);

/* The functions below change the file atomically, under a lock. */

/* Gives `key` an id and a secret, and adds it. A missing file is made. */
MUST_CHECK int keys_add(const char *path, json_object *key, struct buffer *secret,
                        struct error *err);
MUST_CHECK int keys_revoke(const char *path, const char *name, struct error *err);
