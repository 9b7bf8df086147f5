/* The languages of the code interpreter's contexts. */
#pragma once

#include "vmm/base/error.h"

#define CELL_LANGUAGE_SIZE 33
#define CELL_CONTEXT_SIZE (sizeof("default-") - 1 + CELL_LANGUAGE_SIZE)

/* Those that need no Jupyter kernel. Python is first, and NULL is last. */
extern const char *const cell_built_in_languages[];

/* Gives the usual name, in lower case: "JS" is "javascript". NULL or "" is "python". Whether an
 * image has the language is known only in the guest. */
MUST_CHECK int cell_language_read(const char *given, char language[CELL_LANGUAGE_SIZE],
                                  struct error *err);

/* The id of the context that runs a language's cells, unless they name another. */
void cell_language_default_context(const char *language, char id[CELL_CONTEXT_SIZE]);
