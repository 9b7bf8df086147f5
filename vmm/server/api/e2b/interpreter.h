/* One sandbox's contexts. Each is a named Python process that runs one cell at a time. */
#pragma once

#include "vmm/server/api/e2b/interpreter_process.h"

#define INTERPRETER_CONTEXTS_MAX 32
/* This context always exists. Its Python process starts with its first cell. */
#define DEFAULT_CONTEXT "default"

struct interpreter;

struct context {
    struct interpreter *interpreter;
    struct interpreter_process python; /* for whoever has taken the context */

    /* These change only under the interpreter's lock. */
    char id[24]; /* empty in a free slot */
    char *workdir;
    bool taken;
    uint32_t process; /* its Python's number, which may have come with the VM; 0 for none */
};

MUST_CHECK struct interpreter *interpreter_new(struct error *err);
void interpreter_free(struct interpreter **interpreter);

/* Copies the contexts of `source` to a new interpreter, whose VM will start from a snapshot of the
 * source's VM. */
MUST_CHECK int interpreter_inherit(struct interpreter *interpreter, struct interpreter *source,
                                   struct error *err);

/* Returns a new context, taken. `workdir` may be NULL. */
MUST_CHECK struct context *interpreter_add(struct interpreter *interpreter, const char *workdir,
                                           struct error *err);
/* Waits until the context is free, or `cancel` becomes readable. Given a session in `by_force`, it
 * kills a cell that is running. */
MUST_CHECK struct context *interpreter_take(struct interpreter *interpreter, const char *id,
                                            struct session *by_force, int cancel,
                                            struct error *err);
/* An array of {id, language, cwd}. */
json_object *interpreter_list(struct interpreter *interpreter);

/* For a context that has been taken. */
json_object *context_describe(const struct context *context);
/* Starts its Python process, unless that is running. */
MUST_CHECK int context_start(struct context *context, struct session *session, struct exchange *x,
                             struct error *err);
/* Kills its Python process. The next cell gets a new one. */
void context_reset(struct context *context, struct session *session);
/* The same, and frees its slot when it is put back. The default context is only reset. */
void context_remove(struct context *context, struct session *session);
void context_put_back(struct context **context);
#define SCOPED_CONTEXT SCOPED(context_put_back)
