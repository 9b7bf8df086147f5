/* The programs that run cells in a guest. No image holds them: each is a shipped file, which the
 * image's own Python or Node gets in a variable. */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/base/json.h"

enum interpreter_program {
    INTERPRETER_PYTHON,
    INTERPRETER_NODE,
    INTERPRETER_PROGRAM_COUNT
};

enum interpreter_program interpreter_program_for(const char *language);

/* Returns a descriptor of its source. */
MUST_CHECK int interpreter_program_open(enum interpreter_program program, struct error *err);
/* Appends the NAME=VALUE that passes that source. */
MUST_CHECK int interpreter_program_variable(int source, struct buffer *variable, struct error *err);
/* The command that starts a context, as an array. */
MUST_CHECK json_object *interpreter_program_command(const char *language);
