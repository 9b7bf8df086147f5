/* The limits on an image. docs/images.md states them. */
#pragma once

#include "vmm/base/macros.h"

#define IMAGE_SIZE_DEFAULT (64 * GIB) /* all layers, unpacked */
/* Unless a size is named, the layers may unpack to the floor plus this many times their size. */
#define IMAGE_EXPANSION_MAX 100
#define IMAGE_EXPANSION_FLOOR GIB
#define IMAGE_HOLES_MAX (1024 * GIB) /* in sparse files, together */

#define IMAGE_ENTRIES_MAX 5000000
#define IMAGE_DEPTH_MAX 2048
#define IMAGE_ATTRIBUTES_MAX 1000 /* on one file */
/* Bounds the total length of the symbolic link targets that are followed while layers are applied:
 * the floor, plus this many bytes for each file. */
#define IMAGE_DETOUR_MAX 256
#define IMAGE_DETOUR_FLOOR (16 * MIB)
#define IMAGE_LAYERS_MAX 1000
#define IMAGE_DOCUMENT_MAX (8 * MIB) /* an index, a manifest or a config */
#define IMAGE_RECORD_MAX MIB
#define IMAGE_NAME_MAX 512

/* For an owner that has a quota; docs/e2b-templates.md states these. Its records are limited apart
 * from its layers, since every owner's steps have to read them. */
#define IMAGE_OWNER_RECORDS_MAX (16 * MIB)
#define IMAGE_RECORD_CHARGE_MIN (2 * KIB)
/* One conversion may spool this many times the quota. The spool has small files uncompressed. */
#define IMAGE_SPOOL_QUOTA_FACTOR 2

#define CONVERTER_MEMORY_MAX (4 * GIB)
#define CONVERTER_CPU_SECONDS_MAX 3600
