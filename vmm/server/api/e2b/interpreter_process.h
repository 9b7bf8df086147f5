/* One Python process in a session that runs cells: the host's side of guest-agent/interpreter.py.
 */
#pragma once

#include "vmm/server/exchange.h"
#include "vmm/supervisor/session_process.h"

/* The most that one result or line of output may take, as JSON. */
#define INTERPRETER_LINE_MAX (64 * MIB)

/* All zeros is one that does not run. It is for one thread at a time. */
struct interpreter_process {
    struct session *session;
    struct session_listener *listener;
    uint32_t process;
    int64_t cell;  /* tells the last from all before it, in earlier sessions too */
    bool mid_line; /* the next line may be only the end of one */
    struct buffer received;
    size_t taken; /* of that, and how much more is known to hold no end of a line */
    size_t scanned;
    char *workdir;       /* where it started, by its own account */
    char complaint[512]; /* the end of what Python itself has said */
};

/* Waits until it is ready. `workdir` may be NULL. What it says counts as held by `x`, and the
 * wait is "interrupted" if that client leaves. */
MUST_CHECK int interpreter_process_start(struct interpreter_process *python,
                                         struct session *session, const char *workdir,
                                         struct exchange *x, struct error *err);
/* Takes on one that the VM had when it was saved. False if that no longer runs. */
bool interpreter_process_adopt(struct interpreter_process *python, struct session *session,
                               uint32_t process);
/* Between cells: drops what it has said, which concerns no later one. */
void interpreter_process_rest(struct interpreter_process *python);
/* Kills it, if it runs. */
void interpreter_process_stop(struct interpreter_process *python);

/* Sends a cell that is on record. `code` is a string, and `variables` an object or NULL. A kernel
 * that gets another `identity` than before reseeds its generators. */
MUST_CHECK int interpreter_process_submit(struct interpreter_process *python, const char *identity,
                                          json_object *code, json_object *variables,
                                          struct error *err);
/* The cell's next message, which has a known "type". The last is "end_of_execution". If Python has
 * ended, fails with ERROR_KERNEL_DIED. All that `x` held is given back, and the message counts
 * instead.
 */
MUST_CHECK json_object *interpreter_process_next(struct interpreter_process *python,
                                                 struct exchange *x, struct error *err);
/* Raises KeyboardInterrupt in the cell. What it still says is left out of the next one's messages.
 */
void interpreter_process_interrupt(struct interpreter_process *python);
