/* E2B's volumes, which are mayfly's. */
#pragma once

#include "vmm/sandbox/volume_store.h"
#include "vmm/server/front.h"

/* volumes.c: the control plane, for which the API key is the credential. */
int volumes_route_create(struct http_call *call, struct error *err);
int volumes_route_list(struct http_call *call, struct error *err);
int volumes_route_describe(struct http_call *call, struct error *err);
int volumes_route_remove(struct http_call *call, struct error *err);

/* Opens the volume that the route names, if the request has its token. */
MUST_CHECK int volumes_open_by_token(struct http_call *call, struct volume *volume,
                                     struct error *err);
/* A body's "volumeMounts", as a new array of NAME:GUEST. */
MUST_CHECK json_object *volumes_read_mounts(json_object *body, struct error *err);
/* The reverse, from a sandbox's spec. */
json_object *volumes_describe_mounts(json_object *spec);

/* volume_content.c: every route under /volumecontent. */
int volume_content_serve(struct http_call *call, struct error *err);
