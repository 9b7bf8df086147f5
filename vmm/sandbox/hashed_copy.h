/* Copies a known number of bytes between files or pipes, and hashes them on the way. */
#pragma once

#include <stdbool.h>

#include "vmm/base/layer_stack.h"

struct hashed_copy {
    int from; /* both are borrowed, and used at their current offsets */
    int to;   /* or -1, to hash only */
    const char *from_name;
    const char *to_name;
    bool needs_room; /* `to` is in the state folder, so the rule of room.h applies */
    bool from_start; /* `from` is a file: read it from its start, and leave its offset alone */
    const struct mask_range *mask; /* of one layer: these bytes become zeros */
    size_t mask_count;
    struct sha256_digest digest;
};

/* Sets `digest`. If `from` ends early, this fails with ERROR_BAD_SNAPSHOT. */
MUST_CHECK int hashed_copy(struct hashed_copy *copy, uint64_t size, struct error *err);
/* Whether what was copied has this digest of an image, "sha256:...". */
bool hashed_copy_has_digest(const struct hashed_copy *copy, const char *digest);
