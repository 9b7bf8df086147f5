/* The life of a new process, between fork and exec. */
#pragma once

#include "vmm/base/json.h"

/*
 * Executes the command of a START request, with `streams` as its first three descriptors. `report`
 * is a close-on-exec pipe, so the parent reads either a struct error or nothing.
 */
_Noreturn void launch(json_object *request, const int streams[3], int report);
