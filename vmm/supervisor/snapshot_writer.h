/* The process that stores one save. The recorder forks it, so it trusts only its copy of the spec.
 */
#pragma once

#include "vmm/base/json.h"
#include "vmm/base/layer_files.h"

/*
 * Takes one request on `connection`: "pause" {saved, at_expiry}, or "snapshot" {saved, id, name,
 * for_fork}. Reads the monitor's `stream` into a file, and if the owner's quota allows, puts
 * that in the sandbox's `folder` or in a new one. Answers {size}. Either request may have
 * {disk_only}, and a pause {frozen, idle}. `base` is vm_base().
 */
void snapshot_writer_serve(json_object *spec, int folder, int stream, int connection, int image,
                           const struct layer_files *layers, int base);
