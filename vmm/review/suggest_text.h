/* Lays out a suggested policy. Nothing from the log can end a comment, or steer a terminal. */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/review/needs.h"

/* Comments with the denials and the warnings, and then the document. */
void suggest_text_write(struct buffer *text, const char *task, const struct needs *needs,
                        json_object *document);
/* Each of the tally's texts on a line of its own, after `prefix`. */
void suggest_text_list(struct buffer *text, const char *prefix, const struct tally *tally);
