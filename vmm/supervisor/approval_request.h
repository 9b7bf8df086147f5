/* Pins down exactly what a task would be given, and puts that to a person. */
#pragma once

#include "vmm/supervisor/sandbox.h"

/* Reads stdin and measures the inputs, and returns the answer of approval_ask(). */
MUST_CHECK json_object *approval_request_ask(struct sandbox *sandbox,
                                             const struct decision *decision, struct error *err);
/* The first input whose copy was not as it was measured; NULL if there is none. */
const struct copy_path *approval_request_find_change(const struct sandbox *sandbox);
void approval_request_free(struct sandbox *sandbox);
