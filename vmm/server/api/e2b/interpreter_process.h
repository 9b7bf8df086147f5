/* One Python process in a session that runs cells: the host's side of guest-agent/interpreter.py.
 */
#pragma once

#include "vmm/server/exchange.h"
#include "vmm/supervisor/session_process.h"

/* The most that one result or line of output may take, as JSON. */
#define INTERPRETER_LINE_MAX (64 * MIB)

/* All zeros means that it is not running. Only one thread may use it at a time. */
struct interpreter_process {
    struct session *session;
    struct session_listener *listener;
    uint32_t process;
    int64_t cell;  /* the latest cell's id: unique across earlier sessions too */
    bool mid_line; /* the next line may have lost its beginning */
    struct buffer received;
    size_t taken;          /* bytes of `received` that have been consumed */
    size_t scanned;        /* bytes after those that are known to hold no newline */
    char *workdir;         /* where Python says that it started */
    char stderr_tail[512]; /* the end of Python's own stderr */
};

/* Starts Python and waits until it is ready. `workdir` may be NULL. Its output is counted against
 * `x` with exchange_hold(). Fails with ERROR_INTERRUPTED if that client leaves. */
MUST_CHECK int interpreter_process_start(struct interpreter_process *python,
                                         struct session *session, const char *workdir,
                                         struct exchange *x, struct error *err);
/* Attaches to a Python process that the VM had when it was saved. False if that has ended. */
bool interpreter_process_adopt(struct interpreter_process *python, struct session *session,
                               uint32_t process);
/* Call between cells. Drops the buffered output, which no later cell needs. */
void interpreter_process_drop_output(struct interpreter_process *python);
/* Kills it, if it runs. */
void interpreter_process_stop(struct interpreter_process *python);

/*
 * Sends a cell, which must already be in the audit log. `code` is a string, and `variables` an
 * object or NULL. If `identity` differs from the last cell's, Python reseeds its random generators.
 */
MUST_CHECK int interpreter_process_submit(struct interpreter_process *python, const char *identity,
                                          json_object *code, json_object *variables,
                                          struct error *err);
/*
 * The cell's next message, which has a known "type". The last is "end_of_execution". If Python has
 * ended, fails with ERROR_KERNEL_DIED. The bytes counted against `x` are released, and this message
 * is counted instead.
 */
MUST_CHECK json_object *interpreter_process_next(struct interpreter_process *python,
                                                 struct exchange *x, struct error *err);
/* Raises KeyboardInterrupt in the cell. Its later output is left out of the next cell's
 * messages. */
void interpreter_process_interrupt(struct interpreter_process *python);
