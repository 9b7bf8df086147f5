/* JSON Schema 2020-12, with references inside one schema only. docs/policy.md lists the keywords.
 */
#pragma once

#include "vmm/base/document.h"

struct schema;

/* Compiles a value from document_parse_source(), found on `line`, and keeps a reference to it.
 * Returns NULL if it added any error to `faults`; a keyword that is not supported is one. */
MUST_CHECK struct schema *schema_compile(json_object *source, unsigned line, struct faults *faults);
void schema_free(struct schema **schema);
#define SCOPED_SCHEMA SCOPED(schema_free)

json_object *schema_source(const struct schema *schema);
/* The part of the source that a "$ref" names, or NULL. */
json_object *schema_look_up(const struct schema *schema, const char *reference);

enum schema_quoting {
    SCHEMA_QUOTE_NOTHING, /* messages hold only the schema's own text, and array indices */
    SCHEMA_QUOTE_KEYS,
};

/* Checks a value from document_parse(). Fails with ERROR_SCHEMA_MISMATCH, or with ERROR_TOO_COMPLEX
 * if the check needs more steps than the value's size allows. Threads may share a schema.
 *
 * Numbers are compared exactly. Most callers will read fractions as doubles, so a value that has
 * one with more digits than a double holds must also pass when rounded that way. */
MUST_CHECK int schema_check(const struct schema *schema, json_object *value,
                            enum schema_quoting quoting, struct error *err);
