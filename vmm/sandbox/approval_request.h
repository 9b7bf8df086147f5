/* Captures exactly what a sandbox would be given, and asks a person to approve it. */
#pragma once

#include "vmm/sandbox/sandbox.h"

/* Reads all of stdin and hashes the input files. Returns the answer of approval_ask(). */
MUST_CHECK json_object *approval_request_ask(struct sandbox *sandbox,
                                             const struct decision *decision, struct error *err);
/* The first input that changed between its approval and its copy, or NULL. */
const struct copy_path *approval_request_find_change(const struct sandbox *sandbox);
void approval_request_free(struct sandbox *sandbox);
