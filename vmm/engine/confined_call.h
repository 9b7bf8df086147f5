/* Runs code that reads a guest's frames in a confined child, for a caller that is not confined. */
#pragma once

#include "vmm/base/error.h"

struct confined_call {
    int (*run)(void *context, struct error *err);
    void *context; /* the child has a copy of our memory, so what it changes is not seen here */
    int fd;        /* the only one of our descriptors that the child keeps */
    int64_t time_limit;
};

/* Waits for the call, which can open no file and start no process. The child dies with the calling
 * thread. A guest may have taken it over, so its error's code is ERROR_WARM_UP_FAILED if it says
 * so, and ERROR_HOST_ERROR otherwise. */
MUST_CHECK int confined_call(const struct confined_call *call, struct error *err);
