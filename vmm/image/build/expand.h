/* Quotes, escapes and variables in an instruction's words. */
#pragma once

#include "vmm/base/json.h"

#define EXPANDED_SIZE_MAX MIB
#define EXPANSION_DEPTH_MAX 32
/* Bounds a whole build's expansions: each byte that is written or compared is one step. */
#define EXPANSION_STEPS_MAX 200000000

struct expander {
    /* Maps names to values. NULL only checks the syntax: see expand_is_unknown(). */
    json_object *variables;
    char escape;
    bool is_literal; /* words are copied as they are */
    uint64_t *steps; /* taken so far */
};

/* Removes quotes and escapes, and replaces variables. The caller frees the result. */
MUST_CHECK char *expand_word(const struct expander *expander, const char *word, struct error *err);
/* The same for a here-document, in which quotes mean nothing. */
MUST_CHECK char *expand_document(const struct expander *expander, const char *text,
                                 struct error *err);
/* Whether a result of checking the syntax depends on a variable. */
bool expand_is_unknown(const struct expander *expander, const char *result);
/* Counts other work against the same bound. */
MUST_CHECK int expand_charge(const struct expander *expander, uint64_t steps, struct error *err);

/* The length of the word at `text`, up to the first space outside quotes and "${}". */
size_t expand_word_length(const char *text, char escape);
