/* $MAYFLY_WEAKNESS is a space-separated list of the defences to disable. */
#pragma once

#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/base64.h"
#include "vmm/base/macros.h"

/* A copy of the list, since a forked supervisor wipes its environment. */
static char weaknesses[4096];

__attribute__((constructor)) static void read_weaknesses(void)
{
    snprintf(weaknesses, sizeof(weaknesses), "%s", getenv("MAYFLY_WEAKNESS") ?: "");
}

static inline bool is_weak(const char *name)
{
    const char *list = weaknesses;

    for (size_t length; *list; list += length + (list[length] == ' ')) {
        length = strcspn(list, " ");
        if (length == strlen(name) && !strncmp(list, name, length))
            return true;
    }
    return false;
}

/* Appends the secret in `variable` as HTTP Basic credentials. The length of `user` sets the
 * secret's alignment in the base64. */
static inline void append_basic(struct buffer *out, const char *user, const char *variable)
{
    char pair[256];

    snprintf(pair, sizeof(pair), "%s:%s", user, getenv(variable));
    buffer_printf(out, "BASIC_%s=", user);
    base64_append(out, pair, strlen(pair));
}

/* Begins a function that the linker substitutes for `name`. The original is __real_NAME. */
#define WRAP(type, name, ...)                                                                      \
    __typeof__(name) __real_##name, __wrap_##name;                                                 \
    type __wrap_##name(__VA_ARGS__)
