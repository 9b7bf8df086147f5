/* A session's contexts. Each is a named Python process, guest-agent/interpreter.py, that runs one
 * cell at a time. The supervisor starts it, records each cell and sends it. The client reads the
 * output: see vmm/sandbox/interpreter.h. */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/sandbox/control.h"

/* The number of the Python that is already running when a session opens, if its image has warm
 * imports. */
#define WARM_INTERPRETER_PROCESS (UINT32_C(1) << 31)

struct supervisor;
struct connection;

struct interpreter {
    int source; /* interpreter.py, held open */
    int64_t last_cell;
    int64_t last_context;
    struct context {
        char id[24]; /* empty in a free slot */
        char *workdir;
        uint32_t process; /* its Python's number, which may have ended; 0 for none */
        bool is_new;      /* its creator has yet to be answered */
        struct connection *holder;
    } contexts[CONTROL_CONTEXTS_MAX];
};

/* The command that starts an interpreter, and the variable that passes it its source. */
extern const char *const interpreter_argv[];
MUST_CHECK int interpreter_source_variable(int source, struct buffer *variable, struct error *err);

/* Call before the supervisor is confined. */
MUST_CHECK int interpreter_open(struct interpreter *interpreter, struct error *err);

/* For a snapshot. */
json_object *interpreter_save(const struct interpreter *interpreter);
void interpreter_restore(struct interpreter *interpreter, json_object *saved);

int interpreter_start_cell(struct supervisor *s, struct connection *c, struct error *err);
int interpreter_take(struct supervisor *s, struct connection *c, const struct frame *frame,
                     struct error *err);
void interpreter_release(struct supervisor *s, struct connection *c);
int interpreter_start_list(struct supervisor *s, struct connection *c, struct error *err);
int interpreter_start_reset(struct supervisor *s, struct connection *c, struct error *err);
