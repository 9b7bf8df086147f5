/* What `mayfly image` prints. */
#pragma once

#include "vmm/cli/image_options.h"

/* Prints valid UTF-8, whatever bytes an image's settings hold. */
void image_report_json(json_object *value);
/* Says that an image is now stored: its record with --json, nothing with --quiet, else one line. */
void image_report_stored(json_object *record);
/* Every image: an array of records with --json, names with --quiet, else a table. */
MUST_CHECK int image_report_all(struct error *err);
