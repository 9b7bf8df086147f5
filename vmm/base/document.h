/*
 * mayfly's JSON parser. JSON is checked here and then acted on elsewhere, so it must have one
 * meaning. json-c's own parser keeps the last of two equal keys, cuts a key at a NUL, clamps large
 * integers, accepts NaN, and forgets lines. This one builds the same json-c values, and refuses:
 *
 *   - a duplicate key, or one that holds a NUL;
 *   - bytes that are not UTF-8, and an escaped surrogate that lacks its partner;
 *   - a number that a double would turn into infinity, or into zero when it is not.
 *
 * Every number keeps its exact text, which json_object_get_string() returns. A UTF-8 byte order
 * mark is skipped. JSON's null is NULL, as everywhere in json-c.
 */
#pragma once

#include "vmm/base/faults.h"
#include "vmm/base/json.h"

#define DOCUMENT_NUMBER_MAX 400 /* characters */
/* Bounds memory. An object counts as DOCUMENT_OBJECT_WEIGHT values, for its hash table. */
#define DOCUMENT_VALUES_MAX 4000000
#define DOCUMENT_OBJECT_WEIGHT 8

/* Reads RFC 8259 JSON of any type. Fails with ERROR_BAD_JSON, in a message that quotes nothing. */
MUST_CHECK int document_parse_utf8(const char *text, size_t size, json_object **value,
                                   struct error *err);
/* The same for a file that a person may have saved, which can be UTF-16 with a byte order mark. */
MUST_CHECK int document_parse(const char *text, size_t size, json_object **value,
                              struct error *err);

/* Reads a file that a person wrote: comments and trailing commas are accepted, and lines are
 * remembered. A duplicate key is added to `faults`, and reading continues. Returns -1 after any
 * other fault. */
MUST_CHECK int document_parse_source(const char *text, size_t size, json_object **value,
                                     struct faults *faults);

/* In such a file, the line of an object's key or an array's item; 0 if there is none. */
unsigned document_key_line(json_object *object, const char *key);
unsigned document_item_line(json_object *array, size_t index);
