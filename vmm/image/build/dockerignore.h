/* The rules of a .dockerignore file, for a walk down the context. The file may be hostile. */
#pragma once

#include <stdbool.h>

#include "vmm/base/error.h"

#define DOCKERIGNORE_SIZE_MAX MIB
#define DOCKERIGNORE_RULES_MAX 4096
#define DOCKERIGNORE_DEPTH_MAX 60 /* parts in one rule */

/* All zeros ignores nothing. */
struct dockerignore {
    struct dockerignore_rule *rules;
    size_t count;
};
void dockerignore_free(struct dockerignore *ignore);

/* An error begins with "line N: ". Free `ignore` even then. */
MUST_CHECK int dockerignore_parse(struct dockerignore *ignore, const char *text, size_t size,
                                  struct error *err);

/* How far each rule has matched one path. Release it with free(). */
struct ignore_state {
    bool is_ignored;
    bool may_keep_below; /* a later "!" rule can still match something in this folder */
    uint64_t progress[];
};
/* The state of `name` in the folder whose state is `parent`. With a NULL parent, the root's. */
MUST_CHECK struct ignore_state *dockerignore_enter(const struct dockerignore *ignore,
                                                   const struct ignore_state *parent,
                                                   const char *name);
