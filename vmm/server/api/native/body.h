/* Reads the small JSON bodies and the queries of the native API. A name that is not known fails
 * with ERROR_BAD_REQUEST, so that a misspelt restriction or filter is never ignored. */
#pragma once

#include "vmm/server/front.h"

#define FIELDS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* front_read_json(), for a body that may have only `fields`, which may be NULL. */
MUST_CHECK json_object *body_read(struct http_call *call, const char *const *fields,
                                  struct error *err);
/* Each of `names` may be given once. */
MUST_CHECK int query_check(const struct exchange *x, const char *const *names, struct error *err);

/* These leave their target as it is if the field is absent or null. A number must be above 0. */
MUST_CHECK int body_text(json_object *body, const char *field, const char **text,
                         struct error *err);
MUST_CHECK int body_flag(json_object *body, const char *field, bool *flag, struct error *err);
MUST_CHECK int body_count(json_object *body, const char *field, unsigned max, unsigned *count,
                          struct error *err);
MUST_CHECK int body_size(json_object *body, const char *field, uint64_t *size, struct error *err);
MUST_CHECK int body_duration(json_object *body, const char *field, int64_t *span,
                             struct error *err);
MUST_CHECK int query_count(const struct exchange *x, const char *name, int64_t max, int64_t *count,
                           struct error *err);
