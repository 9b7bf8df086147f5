/* The handlers of E2B's template API. The route's first parameter is a template's id or name. */
#pragma once

#include "vmm/server/api/e2b/templates/store.h"
#include "vmm/server/front.h"

/* build_routes.c */
int builds_request(struct http_call *call, struct error *err);
int builds_start(struct http_call *call, struct error *err);
int builds_status(struct http_call *call, struct error *err);
int builds_cancel(struct http_call *call, struct error *err);

/* upload_routes.c. An upload's credential is the signature in its link. */
int uploads_route_link(struct http_call *call, struct error *err);
int uploads_route_receive(struct http_call *call, struct error *err);

/* template_routes.c */
int templates_list(struct http_call *call, struct error *err);
int templates_describe(struct http_call *call, struct error *err);
int templates_list_builds(struct http_call *call, struct error *err);
int templates_find_alias(struct http_call *call, struct error *err);
int templates_remove(struct http_call *call, struct error *err);

/* tag_routes.c */
int tags_list(struct http_call *call, struct error *err);
int tags_assign(struct http_call *call, struct error *err);
int tags_remove(struct http_call *call, struct error *err);

/* template_routes.c: opens the caller's store, and finds one of its templates. */
MUST_CHECK json_object *templates_open(const struct http_call *call, struct template_store *store,
                                       const char *word, struct error *err);
/* template_routes.c: template_check_grant(), which records a denial. */
MUST_CHECK int templates_admit(const struct http_call *call, struct error *err);
/* tag_routes.c: the body's "tags" as a new array, each once. Each may be written NAME:TAG. `first`,
 * if it is not NULL, is one more. */
MUST_CHECK json_object *tags_read(json_object *body, const char *first, struct error *err);
