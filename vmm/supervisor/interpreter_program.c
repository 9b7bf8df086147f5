#include "vmm/supervisor/interpreter_program.h"

#include <string.h>
#include <unistd.h>

#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/base/paths.h"

#define SOURCE_VARIABLE "MAYFLY_KERNEL"
/* Linux limits one environment variable to 128K. */
#define SOURCE_SIZE_MAX (120 * KIB)

/* A source is several files with form feeds between them. The first defines start(). */
static const struct {
    const char *file;
    const char *const argv[4];
} programs[] = {
    [INTERPRETER_PYTHON] = {"interpreter.py",
                            {"python3", "-c",
                             "import os; loader, *files = os.environ.pop('" SOURCE_VARIABLE
                             "').split('\\f'); exec(loader); start(files)"}},
    [INTERPRETER_NODE] = {"interpreter.js",
                          {"node", "-e",
                           "const [loader, ...files] = process.env." SOURCE_VARIABLE
                           ".split('\\f'); eval(loader + 'start(files)')"}},
};

enum interpreter_program interpreter_program_for(const char *language)
{
    return !strcmp(language, "javascript") || !strcmp(language, "typescript") ? INTERPRETER_NODE
                                                                              : INTERPRETER_PYTHON;
}

int interpreter_program_open(enum interpreter_program program, struct error *err)
{
    return paths_open_shipped(programs[program].file, err);
}

int interpreter_program_variable(int source, struct buffer *variable, struct error *err)
{
    SCOPED_FREE char *text = memory_new(SOURCE_SIZE_MAX + 1, 1);
    const ssize_t size = pread(source, text, SOURCE_SIZE_MAX, 0);

    if (size <= 0 || (size_t)size == SOURCE_SIZE_MAX)
        return fail(err, ERROR_NOT_INSTALLED,
                    "the code interpreter cannot be read: reinstall mayfly");
    buffer_printf(variable, SOURCE_VARIABLE "=%s", text);
    return 0;
}

json_object *interpreter_program_command(const char *language)
{
    json_object *command = json_new_text_array(programs[interpreter_program_for(language)].argv);

    json_append_text(command, language);
    return command;
}
