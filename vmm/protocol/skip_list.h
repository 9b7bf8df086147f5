/* The entries that one copy left out, each with its reason. */
#pragma once

#include "vmm/base/macros.h"

/* A list names this many entries, and only counts the rest. */
#define SKIP_LIST_MAX 1000

enum skip_reason {
    SKIP_LINK_LEADS_OUT,
    SKIP_SYMBOLIC_LINK, /* these two: the destination holds only regular files */
    SKIP_EMPTY_FOLDER,
    SKIP_SPECIAL_FILE,
    SKIP_GIT_DATA,
    SKIP_RUN_FAILED,
    SKIP_NOT_COPIED,
    SKIP_WRITE_FAILED,
    SKIP_LENT,
    SKIP_CANNOT_APPLY,
};

/* All zeros is an empty list. */
struct skip_list {
    struct skipped_entry {
        char *path; /* within the copy; "" for its root */
        enum skip_reason reason;
    } * entries;
    size_t count;
    size_t omitted; /* how many more were left out */
};

/* Copies `path`. Past the limit, the entry is only counted. `list` may be NULL. */
void skip_list_add(struct skip_list *list, const char *path, enum skip_reason reason);
void skip_list_free(struct skip_list *list);

/* The reason as an identifier for programs, and as a clause for messages. */
const char *skip_reason_name(enum skip_reason reason);
const char *skip_reason_text(enum skip_reason reason);
