/* What dockerfile.c shares with the parser and the builder. Private to this folder. */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/image/build/dockerfile.h"
#include "vmm/image/build/expand.h"

/* Adds an instruction with empty lists, which lasts until the next call. */
MUST_CHECK struct instruction *dockerfile_append(struct dockerfile *file, unsigned line,
                                                 struct error *err);
/* Checks that the last instruction may stand where it does, and counts the stages. */
MUST_CHECK int dockerfile_check_order(struct dockerfile *file, struct error *err);

/* Checks all that does not depend on a variable's value. */
MUST_CHECK int instruction_check(const struct instruction *instruction,
                                 const struct expander *expander, struct error *err);
int instruction_fail_usage(const struct instruction *instruction, struct error *err);
/* The here-document that `word` begins, or NULL. */
json_object *instruction_heredoc(const struct instruction *instruction, const char *word);
/* Appends its here-documents as a shell reads them, each after a newline. */
void instruction_append_heredocs(const struct instruction *instruction, struct buffer *text);

/* For an expanded source of COPY or ADD. */
bool source_is_url(const char *source);
MUST_CHECK int source_check(enum instruction_kind kind, const char *source, struct error *err);
