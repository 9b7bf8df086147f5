/* Pins down exactly what a task would be given, and puts that to a person. */
#pragma once

#include "vmm/supervisor/sandbox.h"

/* Reads stdin and measures the inputs, and returns the answer of approval_ask(). */
MUST_CHECK json_object *consent_ask(struct task *task, const struct decision *decision,
                                    struct error *err);
/* The first input whose copy was not as it was measured; NULL if there is none. */
const struct place *consent_find_change(const struct task *task);
void consent_free(struct task *task);
