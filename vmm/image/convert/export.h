/* Writes a stored image as an OCI archive (image-spec, image-layout.md). */
#pragma once

#include "vmm/image/convert/converter.h"

/* Each stored layer becomes an uncompressed OCI layer, less the files that a later one hides. */
MUST_CHECK int export_image(struct converter *converter, struct error *err);
