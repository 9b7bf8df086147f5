/* Looks into the processes that verify has started. */
#pragma once

#include <sys/types.h>

#include "vmm/base/json.h"

/* Whether a debugger with no special privilege could read a process of this user. */
bool process_is_dumpable(pid_t pid);

/* `values` maps names to strings. Sets a flag in `found` for the name of each that is there. */
typedef int process_search(pid_t pid, json_object *values, json_object *found, struct error *err);
/* The environment that the process started with, as it is now. */
process_search process_search_environment;
/* All of its writable memory. */
process_search process_search_memory;
