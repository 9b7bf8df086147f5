/* The report is one JSON document. The text and HTML forms are made from it alone. */
#pragma once

#include "vmm/verify/verify_run.h"

#define REPORT_VERSION 1

/* Takes ownership of `checks`. `baseline` is an earlier report, or NULL. */
json_object *report_make(struct verify_run *verify, json_object *checks, json_object *baseline);
/* "38 passed, 1 failed, 0 not tested", for the caller to release. */
json_object *report_tally(json_object *report);

/* baseline.c */
MUST_CHECK json_object *baseline_load(const char *path, struct error *err);
/* [{"what", "before", "now"}], where either side may be null. */
json_object *baseline_compare(json_object *baseline, json_object *report);

void report_print_text(json_object *report);
void report_append_html(struct buffer *page, json_object *report);
