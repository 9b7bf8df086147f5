#include "vmm/base/memory.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

static int failure_status;

void memory_exit_on_failure(int status)
{
    failure_status = status;
}

void memory_require(bool succeeded)
{
    static const char message[] = "mayfly: the host is out of memory\n";

    if (succeeded)
        return;
    if (failure_status)
        _exit(failure_status);
    (void)!write(STDERR_FILENO, message, sizeof(message) - 1);
    abort();
}

static void *allocated(void *memory)
{
    memory_require(memory != NULL);
    return memory;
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

char *text_vformat(const char *format, va_list arguments)
{
    char *text;

    memory_require(vasprintf(&text, format, arguments) >= 0);
    return text;
}

char *text_format(const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    char *text = text_vformat(format, arguments);
    va_end(arguments);
    return text;
}
