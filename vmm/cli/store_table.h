/* What the commands that list or act on several sandboxes or snapshots share. */
#pragma once

#include "vmm/sandbox/store.h"

/* Prints the rows that `add` appends to the array that it is given, newest first: as JSON, as ids
 * alone, or as a table. Problems with folders go to stderr. */
MUST_CHECK int store_table_print(store_visitor *add, const char *const *columns, bool as_json,
                                 bool quiet, struct error *err);

/* Calls `act` for each word, and prints the word or else the failure. Returns the exit status. */
int store_table_act(char **words, const char *verb, int (*act)(const char *, struct error *),
                    struct error *err);
