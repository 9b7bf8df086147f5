/* The client's end of a session's code interpreter: see "cell" in control.h. Only one thread at a
 * time may use a cell.
 *
 * The guest's end is guest-agent/interpreter/. It reads a line of JSON for each cell: {cell, code,
 * env, session, session_env}. It writes lines of JSON, which are a guest's claims. Each has a
 * "type" and its "cell":
 *   ready                 {cwd} or {failure}: the first line, and no cell's
 *   number_of_executions  {execution_count}
 *   stdout, stderr        {text, timestamp}
 *   result                {is_main_result}, and any of text, html, markdown, svg, png, jpeg, pdf,
 *                         latex, json, javascript, data, chart and extra
 *   error                 {name, value, traceback}
 *   end_of_execution
 */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/sandbox/cell_language.h"
#include "vmm/sandbox/client.h"

/* The most that one result or line of output may take, as JSON. */
#define INTERPRETER_LINE_MAX (64 * MIB)

/* Accounts for the memory that messages take. Running out of it is ERROR_OVERLOADED. */
struct interpreter_budget {
    int (*hold)(void *context, size_t size, struct error *err);
    /* Like document_parse(), and holds what the values take. */
    int (*parse)(void *context, const struct buffer *text, json_object **value, struct error *err);
    void (*release_all)(void *context);
    void *context;
};

/* One turn in a context. */
struct cell {
    struct attachment attachment;
    struct interpreter_budget budget;
    const char *context; /* its id; NULL until the supervisor has answered */
    char *workdir;       /* may be NULL */
    char language[CELL_LANGUAGE_SIZE];
    int64_t number;

    bool mid_line; /* the next line may have lost its beginning */
    struct buffer received;
    size_t taken;          /* bytes of `received` that have been consumed */
    size_t scanned;        /* bytes after those that are known to hold no newline */
    char stderr_tail[512]; /* the end of the interpreter's own stderr */
};
#define CELL_NONE ((struct cell){.attachment = ATTACHMENT_NONE})

/* Sends a "cell" request, which it takes, and waits until the context is ready. Code that names no
 * context runs in the default one of its language. If the image lacks the language, fails with
 * ERROR_COMMAND_NOT_FOUND. Close the cell even if this fails. */
MUST_CHECK int cell_open(struct cell *cell, const struct sandbox_client *client,
                         json_object *request, struct interpreter_budget budget, struct error *err);
/* Ends the turn. Code that is still running runs on. */
void cell_close(struct cell *cell);
#define SCOPED_CELL SCOPED(cell_close)

/* The cell's next message, which has a known "type". The last is "end_of_execution". If the process
 * has ended, fails with ERROR_KERNEL_DIED. The budget is released, and then holds this message. */
MUST_CHECK json_object *cell_next(struct cell *cell, struct error *err);
/* Raises KeyboardInterrupt in the cell. Its later output is left out of the next cell's. */
void cell_interrupt(struct cell *cell);
/* The context's next cell gets a new process. */
void cell_kill_process(struct cell *cell);
