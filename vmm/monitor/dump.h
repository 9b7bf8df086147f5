/* Copies a paused guest's scratch disk and memory to the start of a sparse file, as a template has
 * them. Pages of zeros stay holes. */
#pragma once

#include "vmm/monitor/machine.h"

MUST_CHECK int dump_guest(struct machine *machine, int file, struct error *err);
