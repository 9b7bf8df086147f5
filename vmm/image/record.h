/* An image's record: the JSON that names its file and holds its settings. */
#pragma once

#include "vmm/image/image.h"

/* Reads a record into `image`, leaving its root alone. */
MUST_CHECK int image_record_load(struct image *image, int fd, struct error *err);
/* Sets the members of `image` from its record. */
MUST_CHECK int image_record_read(struct image *image, struct error *err);

/* Checks the settings in `from` (the members of struct image from "env" on), which may be
 * hostile or NULL, and lays them over those of `record`. Variables merge by name. */
MUST_CHECK int image_record_apply(json_object *record, json_object *from, struct error *err);
