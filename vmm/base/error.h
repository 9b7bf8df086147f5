/*
 * The one error convention: a function that can fail takes `struct error *` last, and returns a
 * negative number (or NULL) with it filled in. Callers pass it up; only the top prints it.
 */
#pragma once

#include "vmm/base/error_code.h"
#include "vmm/base/macros.h"

#define ERROR_MESSAGE_MAX 1024
/* A program's status when mayfly itself refused or failed, bad usage included. */
#define EXIT_MAYFLY 125

struct error {
    enum error_code code;
    char message[ERROR_MESSAGE_MAX]; /* one line: action, object, cause and remedy */
};

/* These keep errno. Control characters in the message become '?', so it stays one safe line. */
void error_set(struct error *err, enum error_code code, const char *format, ...) PRINTF_LIKE(3, 4);
/* Appends ": " and the text of errno. The code is ERROR_HOST_ERROR. */
void error_set_errno(struct error *err, const char *format, ...) PRINTF_LIKE(2, 3);
/* Puts context and ": " before the message of an error that is already set. */
void error_prefix(struct error *err, const char *format, ...) PRINTF_LIKE(2, 3);

/* The same, as expressions that evaluate to -1: `return fail_errno(err, "cannot open %s",
 * path);`. */
#define fail(...)                                                                                  \
    __extension__({                                                                                \
        error_set(__VA_ARGS__);                                                                    \
        -1;                                                                                        \
    })
#define fail_errno(...)                                                                            \
    __extension__({                                                                                \
        error_set_errno(__VA_ARGS__);                                                              \
        -1;                                                                                        \
    })
#define fail_within(...)                                                                           \
    __extension__({                                                                                \
        error_prefix(__VA_ARGS__);                                                                 \
        -1;                                                                                        \
    })
