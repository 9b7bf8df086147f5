/* Collects the errors and notes about hand-written files, so that all can be shown at once. */
#pragma once

#include <stdbool.h>

#include "vmm/base/error.h"

/* Faults past this many are not stored. Errors among them are still counted. */
#define FAULTS_KEPT_MAX 1000

struct fault {
    char *file;
    unsigned line; /* 0 for the file as a whole */
    char *message;
    bool is_note; /* worth knowing, but not a reason to refuse the file */
};

/* All zeros is an empty list. */
struct faults {
    const char *file;    /* the file being read, to which new faults belong; borrowed */
    size_t errors;       /* how many were not notes */
    struct fault *items; /* grouped by file, then sorted by line */
    size_t count;
};

void faults_add(struct faults *faults, unsigned line, const char *format, ...) PRINTF_LIKE(3, 4);
void faults_note(struct faults *faults, unsigned line, const char *format, ...) PRINTF_LIKE(3, 4);

/* Sets `err` to the fault in one line: "FILE: line N: MESSAGE". */
void fault_describe(const struct fault *fault, enum error_code code, struct error *err);

void faults_free(struct faults *faults);
#define SCOPED_FAULTS SCOPED(faults_free)
