/* The life of a new process, between fork and exec. */
#pragma once

#include "vmm/base/json.h"

/* What the child writes to `report` if it cannot become the command. */
struct launch_failure {
    char code[32];
    char message[ERROR_MESSAGE_MAX];
};

/*
 * Becomes the command of a START request, with `streams` as its first three descriptors. `report`
 * is close-on-exec, so the parent reads either a failure or nothing.
 */
_Noreturn void launch(json_object *request, const int streams[3], int report);
