/* Prints untrusted text, with terminal control codes and invisible characters escaped. */
#pragma once

#include "vmm/base/json.h"

void display_text(const char *text, size_t size);
/* "mayfly: MESSAGE" on stderr. */
void display_error(const struct error *err);
/* A plain word as it is, and anything else as JSON on one line. */
void display_value(json_object *value);
/* One line of JSON, and a newline. */
void display_json(json_object *value);
/* The same, over many lines. */
void display_json_indented(json_object *value);
/* An array of objects as a table. `members` ends with NULL, and names its columns. */
void display_table(json_object *rows, const char *const *members);
