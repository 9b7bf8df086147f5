#include "vmm/base/faults.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/base/unicode.h"

static size_t insertion_index(const struct faults *faults, const struct fault *fault)
{
    size_t position = faults->count;

    for (size_t i = 0; i < faults->count; i++) {
        if (strcmp(faults->items[i].file, fault->file) != 0)
            continue;
        if (faults->items[i].line > fault->line)
            return i;
        position = i + 1;
    }
    return position;
}

PRINTF_LIKE(4, 0)
static void add_fault(struct faults *faults, unsigned line, bool is_note, const char *format,
                      va_list args)
{
    char message[ERROR_MESSAGE_MAX];
    struct buffer valid = {0};

    faults->errors += !is_note;
    /* Notes leave room for errors. */
    if (faults->count >= (is_note ? FAULTS_KEPT_MAX / 2 : FAULTS_KEPT_MAX))
        return;
    vsnprintf(message, sizeof(message), format, args);
    /* A quotation may have been cut inside a character. */
    unicode_append_valid(&valid, message, strlen(message));
    struct fault fault = {text_copy(faults->file ? faults->file : ""), line, valid.data, is_note};
    faults->items = memory_resize(faults->items, faults->count + 1, sizeof(fault));
    size_t position = insertion_index(faults, &fault);
    memmove(&faults->items[position + 1], &faults->items[position],
            (faults->count++ - position) * sizeof(fault));
    faults->items[position] = fault;
}

void faults_add(struct faults *faults, unsigned line, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    add_fault(faults, line, false, format, args);
    va_end(args);
}

void faults_note(struct faults *faults, unsigned line, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    add_fault(faults, line, true, format, args);
    va_end(args);
}

void fault_describe(const struct fault *fault, enum error_code code, struct error *err)
{
    error_set(err, code, "%s%s", fault->is_note ? "note: " : "", fault->message);
    if (fault->line > 0)
        error_prefix(err, "%s: line %u", fault->file, fault->line);
    else
        error_prefix(err, "%s", fault->file);
}

void faults_free(struct faults *faults)
{
    for (size_t i = 0; i < faults->count; i++) {
        free(faults->items[i].file);
        free(faults->items[i].message);
    }
    free(faults->items);
    *faults = (struct faults){0};
}
