/*
 * A Dockerfile as a list of instructions whose syntax has been checked. Variables are expanded
 * later, when the builder knows their values. The text may be hostile. docs/dockerfiles.md states
 * the limits.
 */
#pragma once

#include "vmm/base/json.h"

#define DOCKERFILE_SIZE_MAX (4 * MIB)
#define DOCKERFILE_INSTRUCTIONS_MAX 4096
#define DOCKERFILE_STAGES_MAX 256
#define INSTRUCTION_FLAGS_MAX 64
#define INSTRUCTION_HEREDOCS_MAX 64

enum instruction_kind {
    INSTRUCTION_ADD,
    INSTRUCTION_ARG,
    INSTRUCTION_CMD,
    INSTRUCTION_COPY,
    INSTRUCTION_ENTRYPOINT,
    INSTRUCTION_ENV,
    INSTRUCTION_EXPOSE,
    INSTRUCTION_FROM,
    INSTRUCTION_HEALTHCHECK,
    INSTRUCTION_LABEL,
    INSTRUCTION_MAINTAINER,
    INSTRUCTION_ONBUILD,
    INSTRUCTION_RUN,
    INSTRUCTION_SHELL,
    INSTRUCTION_STOPSIGNAL,
    INSTRUCTION_USER,
    INSTRUCTION_VOLUME,
    INSTRUCTION_WORKDIR,
    INSTRUCTION_KIND_COUNT,
};

struct instruction {
    enum instruction_kind kind;
    unsigned line;      /* where it begins; for dockerfile_add(), its position from 1 */
    char *text;         /* all of it but its here-documents, on one line */
    json_object *flags; /* "NAME" or "NAME=VALUE", without the dashes */
    /*
     * Its arguments, with their quotes and variables:
     *
     *   RUN, CMD, ENTRYPOINT   one line for the shell, or with `is_exec` a program's arguments
     *   HEALTHCHECK            the same, or nothing for NONE
     *   ENV, LABEL             NAME, VALUE, NAME, VALUE...
     *   ARG                    NAME or NAME=DEFAULT, for each
     *   FROM                   the image, and the stage's name in lower case if it has one
     *   ONBUILD                the instruction, as text with its here-documents
     */
    json_object *words;
    json_object *heredocs; /* {word, name, content, expands}; `word` is as in "<<EOF" */
    bool is_exec;

    /* These are only for dockerfile_add(), whose caller sets them afterwards. */
    bool is_literal;  /* its words have no quotes, escapes or variables */
    bool no_cache;    /* it and every later step run again */
    const char *user; /* borrowed: for RUN, in place of USER's */
    /* Borrowed: for COPY, a tar, plain or compressed, in place of the context; or -1. Only the
     * jailed converter parses it. */
    int archive;
};

/* All zeros is an empty one. */
struct dockerfile {
    struct instruction *instructions;
    size_t count;
    size_t stage_count;
    char escape; /* 0 for a backslash */
};

void dockerfile_free(struct dockerfile *file);
#define SCOPED_DOCKERFILE SCOPED(dockerfile_free)

/* Fails with ERROR_BAD_USAGE, ERROR_NOT_SUPPORTED or ERROR_TOO_LARGE, and "line N: " before the
 * message. Free `file` even then. */
MUST_CHECK int dockerfile_parse(struct dockerfile *file, const char *text, size_t size,
                                struct error *err);
/* Reads one of an image's ONBUILD instructions into an empty `file`. */
MUST_CHECK int dockerfile_parse_trigger(struct dockerfile *file, const char *text,
                                        struct error *err);

/* Appends a step that has no text, and checks it as the parser would. Both lists end with NULL, and
 * `flags` may be NULL. The result lasts until the next call. */
MUST_CHECK struct instruction *dockerfile_add(struct dockerfile *file, enum instruction_kind kind,
                                              const char *const *flags, const char *const *words,
                                              bool is_exec, struct error *err);

/* In upper case. */
const char *instruction_name(enum instruction_kind kind);
/* NULL past the last. */
const char *instruction_word(const struct instruction *instruction, size_t index);
