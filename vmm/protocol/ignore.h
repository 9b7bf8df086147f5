/*
 * Git's ignore rules, as in gitignore(5), for a walk that visits paths in the order of a tree. The
 * rules may be hostile, so their size and the work of matching them are bounded.
 */
#pragma once

#include "vmm/protocol/tree.h"

#define IGNORE_FILE ".gitignore"
/* The most text of rules that may apply to one path. */
#define IGNORE_TEXT_MAX (4 * MIB)

/* All zeros is an empty set. */
struct ignore_rules {
    struct ignore_level *innermost;
    size_t text_size;
    uint64_t checked; /* paths */
    uint64_t steps;
    bool overwhelmed; /* a bound was passed. From then on, nothing is ignored. */
};

void ignore_rules_free(struct ignore_rules *rules);
#define SCOPED_IGNORE_RULES SCOPED(ignore_rules_free)

/* Whether `path` is ignored, by a rule or because a folder above it is. Call it for each folder
 * before the folder's own rules are added. */
bool ignore_check(struct ignore_rules *rules, const char *path, bool is_folder);

/* Adds a file of rules for what is in `folder`. They win over those added before. If the file lies
 * above the tree, `lead` is the path from its folder to `folder`, with a final slash; else "". */
void ignore_add(struct ignore_rules *rules, const char *folder, const char *lead, const char *text,
                size_t size);
/* Says that the rules added so far do not apply in `folder`, which is another repository. */
void ignore_restart(struct ignore_rules *rules, const char *folder);
