/* Indexes, manifests and configs, in OCI's form and in Docker's. */
#pragma once

#include "vmm/image/convert/source.h"

/* Applies the image in a layout or a `docker save` archive. Returns 1, or 0 if the source is
 * neither. */
MUST_CHECK int layout_apply(struct converter *converter, struct source *source, struct error *err);

/* Answers with the settings and the list of layers that a registry has under the request's
 * reference. */
MUST_CHECK int manifest_pull(struct converter *converter, struct error *err);
/* Applies the registry's layers that the request lists. */
MUST_CHECK int manifest_pull_layers(struct converter *converter, struct error *err);

/* Applies a manifest. Given an index, applies the manifest that best fits this host. */
MUST_CHECK int manifest_apply(struct converter *converter, struct source *source,
                              json_object *manifest, struct error *err);

/* Reads and parses a JSON file. Verifies it against `digest`, unless that is NULL. */
MUST_CHECK json_object *manifest_read(struct source *source, const char *name, const char *digest,
                                      struct error *err);
MUST_CHECK json_object *manifest_parse(const struct buffer *text, struct error *err);

/* Checks a config's platform and its number of layers, and puts its settings in the answer. */
MUST_CHECK int manifest_take_config(struct converter *converter, json_object *config,
                                    size_t layer_count, struct error *err);
