/*
 * The template cache: templates/DIGEST-KEY in the state folder, one sparse file for each image and
 * VM size. KEY covers all else that a template depends on, so a stale one is never opened.
 */
#pragma once

#include "vmm/engine/engine.h"

/* Beyond this much disk space, or half of the file system, the templates used longest ago are
 * removed. */
#define TEMPLATES_SIZE_MAX (2 * GIB)

/* Fills `fd`, an empty file in memory. */
typedef int template_builder(const struct vm_spec *spec, int fd, struct error *err);

/* Returns a read-only descriptor, having built the template if need be. Racing callers build it
 * once, and share its failure. None ever sees part of one, or waits for another template's build.
 */
MUST_CHECK int template_open(const struct vm_spec *spec, template_builder *build,
                             struct error *err);

/* Removes templates from `folder`, oldest first and never `keep`, until they fit `size_max`. */
void template_prune(int folder, const char *keep, uint64_t size_max);
