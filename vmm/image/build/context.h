/*
 * A build's context: a folder of the host, whose content may be hostile and may change meanwhile.
 *
 * Nothing outside it is ever opened. The kernel follows no link for us: each name is opened in its
 * folder with O_NOFOLLOW, and a link's target is read as text, as if the context were the root.
 */
#pragma once

#include <limits.h>

#include "vmm/base/buffer.h"
#include "vmm/base/json.h"
#include "vmm/image/build/dockerignore.h"

#define CONTEXT_MATCHES_MAX 100000 /* of one pattern */

struct build_context {
    int folder; /* -1 if the build has none */
    struct dockerignore ignore;
};
#define BUILD_CONTEXT_NONE ((struct build_context){.folder = -1})
void build_context_close(struct build_context *context);

/* Something in the context, with every link on the way to it followed. */
struct context_entry {
    int fd; /* O_PATH */
    struct ignore_state *state;
    uint64_t steps; /* the names that were opened on the way */
};
#define CONTEXT_ENTRY_NONE ((struct context_entry){.fd = -1})
void context_entry_close(struct context_entry *entry);
#define SCOPED_CONTEXT_ENTRY SCOPED(context_entry_close)

/* Returns 1, or 0 if there is nothing at `path`. What is ignored is found too. */
MUST_CHECK int context_find(const struct build_context *context, const char *path,
                            struct context_entry *entry, struct error *err);
/* Appends a regular file's content, and returns 1; or 0 if there is nothing at `path`. */
MUST_CHECK int context_read(const struct build_context *context, const char *path, size_t limit,
                            struct buffer *content, struct error *err);

/* Returns the paths that a source of COPY names, in order. A source without wildcards must exist.
 * One that climbs out of the context is refused. `steps` counts the work of one instruction. */
MUST_CHECK json_object *context_match(const struct build_context *context, const char *source,
                                      uint64_t *steps, struct error *err);
