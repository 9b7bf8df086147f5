#include "vmm/base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Replaces C0 and C1 controls, which could start a new line or a terminal escape. */
static void make_printable(char *text)
{
    for (unsigned char *at = (unsigned char *)text; *at; at++) {
        if (*at < 0x20 || *at == 0x7f)
            *at = '?';
        else if (at[0] == 0xc2 && at[1] >= 0x80 && at[1] < 0xa0)
            at[0] = at[1] = '?';
    }
}

/* Formats "CONTEXT: CAUSE". A long context is truncated to leave room for the cause. */
PRINTF_LIKE(3, 0)
static void compose(struct error *err, const char *cause, const char *format, va_list args)
{
    int saved = errno;
    char text[ERROR_MESSAGE_MAX];
    size_t reserved = *cause ? MIN(strlen(cause) + 2, sizeof(text) / 2) : 0;

    vsnprintf(text, sizeof(text) - reserved, format, args);
    if (*cause) {
        size_t used = strlen(text);
        snprintf(text + used, sizeof(text) - used, ": %s", cause);
    }
    make_printable(text);
    memcpy(err->message, text, strlen(text) + 1);
    errno = saved;
}

void error_set(struct error *err, enum error_code code, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    compose(err, "", format, args);
    va_end(args);
    err->code = code;
}

void error_set_errno(struct error *err, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    compose(err, strerror(errno), format, args);
    va_end(args);
    err->code = ERROR_HOST_ERROR;
}

void error_prefix(struct error *err, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    compose(err, err->message, format, args);
    va_end(args);
}
