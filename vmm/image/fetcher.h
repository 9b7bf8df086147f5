/* The registry client, from the supervisor's side. */
#pragma once

#include "vmm/base/child.h"
#include "vmm/image/fetch_options.h"
#include "vmm/image/reference.h"

struct fetcher {
    struct child child;
    struct child login; /* finds its credentials */
    int socket;         /* readable once the client has failed */
};
#define FETCHER_NONE ((struct fetcher){CHILD_NONE, CHILD_NONE, -1})

MUST_CHECK int fetcher_start_with(struct fetcher *fetcher, const struct image_reference *reference,
                                  const struct fetch_options *options, struct error *err);
/* Sets *fd to a pipe down which "manifests/VERSION" or "blobs/DIGEST" will come. For
 * "exists/DIGEST", one byte comes if the repository has that blob. */
MUST_CHECK int fetcher_open(struct fetcher *fetcher, const char *name, int *fd, struct error *err);
/* Reads why the client failed. Always -1. */
int fetcher_failure(struct fetcher *fetcher, struct error *err);
/* Stops the client. Succeeds only if every file requested by digest matched its digest. The
 * converter's own check is not enough: it parses a layer before it can verify it, so a bad layer
 * could have compromised it. */
MUST_CHECK int fetcher_finish(struct fetcher *fetcher, int cancel, struct error *err);
void fetcher_stop(struct fetcher *fetcher);
