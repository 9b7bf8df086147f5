#include "vmm/base/memory.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static void *allocated(void *memory)
{
    static const char message[] = "mayfly: the host is out of memory\n";

    if (memory)
        return memory;
    (void)!write(STDERR_FILENO, message, sizeof(message) - 1);
    abort();
}

void *memory_new(size_t count, size_t size)
{
    return allocated(calloc(MAX(count, 1), size));
}

void *memory_resize(void *memory, size_t count, size_t size)
{
    return allocated(reallocarray(memory, MAX(count, 1), size));
}

char *text_copy(const char *text)
{
    return text ? allocated(strdup(text)) : NULL;
}

char *text_copy_n(const char *text, size_t size)
{
    return allocated(strndup(text, size));
}

char *text_format(const char *format, ...)
{
    va_list arguments;
    char *text;

    va_start(arguments, format);
    const int size = vasprintf(&text, format, arguments);
    va_end(arguments);
    return allocated(size < 0 ? NULL : text);
}
