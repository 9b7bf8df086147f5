/* An image's settings: as members of its record, and as an OCI config (image-spec, config.md). */
#pragma once

#include "vmm/base/json.h"

/* Checks the settings in `from`, which may be hostile or NULL, and lays them over those of
 * `record`. Variables merge by name. A malformed setting is an error if running the image needs it,
 * and is otherwise left out. */
MUST_CHECK int image_record_apply(json_object *record, json_object *from, struct error *err);
/* Removes the settings that an OCI config can hold. */
void image_settings_clear(json_object *record);

/* The settings in a config, still to be checked by image_record_apply(). */
MUST_CHECK json_object *image_settings_from_config(json_object *config);
/* A config with "config", "history" and perhaps "author". It shares nothing with the record. */
MUST_CHECK json_object *image_settings_to_config(json_object *record);
