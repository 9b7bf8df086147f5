/* What is wrong in files that people wrote, gathered so that all of it can be shown at once. */
#pragma once

#include <stdbool.h>

#include "vmm/base/error.h"

/* Further ones are counted but not kept. */
#define FAULTS_KEPT_MAX 1000

struct fault {
    char *file;
    unsigned line; /* 0 for the file as a whole */
    char *message;
    bool is_note; /* worth knowing, but not a reason to refuse the file */
};

/* All zeros is an empty list. */
struct faults {
    const char *file;    /* the one being read, which new faults are put down to; borrowed */
    size_t errors;       /* how many were not notes */
    struct fault *items; /* each file's together, by line */
    size_t count;
};

void faults_add(struct faults *faults, unsigned line, const char *format, ...) PRINTF_LIKE(3, 4);
void faults_note(struct faults *faults, unsigned line, const char *format, ...) PRINTF_LIKE(3, 4);

/* Sets `err` to the fault in one line: "FILE: line N: MESSAGE". */
void fault_describe(const struct fault *fault, enum error_code code, struct error *err);

void faults_free(struct faults *faults);
#define SCOPED_FAULTS SCOPED(faults_free)
