/* A session's contexts. Each is a named process, from guest-agent/interpreter/, that runs one cell
 * at a time. The supervisor starts it, records each cell and sends it. The client reads the output:
 * see vmm/sandbox/interpreter.h. */
#pragma once

#include "vmm/sandbox/cell_language.h"
#include "vmm/sandbox/control.h"
#include "vmm/supervisor/interpreter_program.h"

/* The number of the Python that is already running when a session opens, if its image has warm
 * imports. */
#define WARM_INTERPRETER_PROCESS (UINT32_C(1) << 31)

struct supervisor;
struct connection;

struct interpreter {
    int sources[INTERPRETER_PROGRAM_COUNT]; /* held open */
    int64_t last_cell;
    int64_t last_context;
    struct context {
        char id[CELL_CONTEXT_SIZE]; /* empty in a free slot */
        char language[CELL_LANGUAGE_SIZE];
        char *workdir;
        uint32_t process; /* its command's number, which may have ended; 0 for none */
        bool is_new;      /* its creator has yet to be answered */
        struct connection *holder;
    } contexts[CONTROL_CONTEXTS_MAX];
};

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
