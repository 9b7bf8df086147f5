/* Captures exactly what a sandbox would be given, and asks a person to approve it. */
#pragma once

#include "vmm/policy/approval.h"
#include "vmm/sandbox/sandbox.h"

/* Reads all of stdin, hashes the input files, and calls approval_open(). */
MUST_CHECK int approval_request_open(struct sandbox *sandbox, const struct decision *decision,
                                     struct approval *approval, struct error *err);
/* Adds what was asked to the "approval" event, but for the values of variables. */
void approval_request_describe(const struct sandbox *sandbox, json_object *event);
/* The first input that changed between its approval and its copy, or NULL. */
const struct copy_path *approval_request_find_change(const struct sandbox *sandbox);
void approval_request_free(struct sandbox *sandbox);
