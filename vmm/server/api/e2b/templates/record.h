/* Reads and changes a template's record in memory. store.h describes its members. */
#pragma once

#include "vmm/base/json.h"

#define BUILD_STATUS_WAITING "waiting" /* it has been requested, but has no steps yet */
#define BUILD_STATUS_BUILDING "building"
#define BUILD_STATUS_READY "ready"
#define BUILD_STATUS_ERROR "error"
#define BUILD_ID_SIZE sizeof("01234567-89ab-4def-8123-456789abcdef")

/* Names and tags are kept in lower case. The caller frees the result. */
char *record_fold_name(const char *text, size_t length);
/* `noun` is "name" or "tag". Fails with ERROR_BAD_REQUEST. */
MUST_CHECK int record_check_name(const char *folded, const char *noun, struct error *err);

/* Builds are borrowed from the record. */
size_t record_build_count(json_object *template);
json_object *record_build_at(json_object *template, size_t index);
bool record_has_status(json_object *build, const char *status);
/* These two fail with ERROR_NOT_FOUND. `word` is NAME[:TAG], where TAG may be the id of a build
 * that has a tag. */
MUST_CHECK json_object *record_find_build(json_object *template, const char *id, struct error *err);
MUST_CHECK json_object *record_find_tagged(json_object *template, const char *word,
                                           struct error *err);
/* An array of the tags that point at a build. */
json_object *record_tags_of(json_object *template, json_object *build);
/* Whether it has a tag, or a build that may still get one. */
bool record_is_in_use(json_object *template);

/* Adds a build that waits, and forgets the oldest of those that nothing needs. `tags` is copied. */
json_object *record_add_build(json_object *template, json_object *tags);
void record_set_status(json_object *build, const char *status);
/* {message, step}. `step` may be NULL. */
json_object *record_new_reason(const char *message, const char *step);
/* Ends a build with `reason`, which it takes. With none the build is ready, and gets its tags. */
void record_finish(json_object *template, json_object *build, json_object *reason);

/* Fails with ERROR_QUOTA_EXCEEDED if the template cannot have all of these tags too. */
MUST_CHECK int record_check_tag_count(json_object *template, json_object *tags, struct error *err);
void record_set_tags(json_object *template, json_object *build, json_object *tags);
