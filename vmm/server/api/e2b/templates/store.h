/*
 * One key's templates, in the state folder. Servers that share the folder share them.
 *
 *   e2b/OWNER/templates/ID        the record
 *   e2b/OWNER/templates/ID.uses   a byte for each sandbox that has started from it
 *   e2b/OWNER/logs/BUILD          see build_log.h
 *   e2b/OWNER/uploads/HASH        see uploads.h
 *   e2b/OWNER/turn                locked by whoever changes the key's images
 *   e2b/OWNER/usage               {key_id, size}, for the server's shares of the disk
 *
 * A build that has a tag also has a private image, which has the build's id as its name.
 *
 * A record is {id, name, created, updated, build_count, builds, tags: {TAG: {build, created}}}.
 * Its builds are in the order of their requests. Each is {id, status, tags, created, updated,
 * finished, cpus, memory, disk, base, start, ready, reason}. `tags` are those that it gets if it
 * succeeds, and `base` is the image by which the policy judges it.
 */
#pragma once

#include "vmm/image/import.h"
#include "vmm/server/tenant.h"

#define TEMPLATE_DEFAULT_TAG "default"
#define TEMPLATE_NAME_MAX 128
#define TEMPLATE_TAGS_MAX 64

/* The policy's sessions.templates, with the defaults filled in. */
struct template_limits {
    uint64_t max;
    uint64_t max_size;
    int64_t timeout;
};
struct template_limits template_limits(const struct policy *policy);
/* Fails with ERROR_DENIED unless the policy grants templates. */
MUST_CHECK int template_check_grant(const struct policy *policy, struct error *err);
/* For the key's private images. They borrow from the tenant. */
struct image_options template_image_options(const struct tenant *tenant);

/* Writes a "template" event to the key's audit log. Takes `details`, which may be NULL. `build` and
 * `peer` may be NULL. */
MUST_CHECK int template_audit(const struct tenant *tenant, const char *peer, const char *action,
                              json_object *template, const char *build, json_object *details,
                              struct error *err);

/* Opens one of the key's folders, such as "logs", and makes it if need be. */
MUST_CHECK int template_folder(const struct tenant *tenant, const char *name, struct error *err);

/* The key's records, locked against other threads and servers for as long as this is open. */
struct template_store {
    const struct tenant *tenant;
    int folder; /* -1 if the key has never had a template */
};
#define TEMPLATE_STORE_NONE ((struct template_store){.folder = -1})
MUST_CHECK int template_store_open(struct template_store *store, const struct tenant *tenant,
                                   bool makes, struct error *err);
void template_store_close(struct template_store *store);
#define SCOPED_TEMPLATE_STORE SCOPED(template_store_close)

/* By an id or a name, of which anything after a colon is ignored. Fails with ERROR_NOT_FOUND. A
 * build whose server has gone is found to have failed. */
MUST_CHECK json_object *template_find(const struct template_store *store, const char *word,
                                      struct error *err);
/* An array of the records, newest first. */
MUST_CHECK json_object *template_list(const struct template_store *store, struct error *err);
/* Finds the template of that name, or else makes a record for it, within the policy's limit. */
MUST_CHECK json_object *template_find_or_add(const struct template_store *store, const char *name,
                                             struct error *err);
MUST_CHECK int template_save(const struct template_store *store, json_object *template,
                             struct error *err);
MUST_CHECK int template_remove(const struct template_store *store, json_object *template,
                               struct error *err);

void template_count_use(const struct template_store *store, json_object *template);
/* Returns how many sandboxes have started from it, and sets when the last one did. */
int64_t template_uses(const struct template_store *store, json_object *template, int64_t *last);

/* Takes the key's turn to change its images, and returns the lock. Fails with ERROR_BUSY. */
MUST_CHECK int template_take_turn(const struct tenant *tenant, struct error *err);
/* With the turn, and no store open: removes the key's images that no tag needs. */
void template_collect_images(const struct tenant *tenant);
/* Brings the file "usage" up to date. */
void template_note_usage(const struct tenant *tenant);
