/*
 * An input that names no place in the guest lands in /task. If the command starts elsewhere, the
 * input also gets its name in the working directory, so that `--in f -- cat f` works in any image.
 */
#pragma once

#include "vmm/sandbox/sandbox.h"

/* Call it once the inputs are in. Sets the `alias` of their manifests. */
MUST_CHECK int input_aliases_place(struct sandbox *sandbox, struct error *err);
