/* Sends a paused guest to a blocking stream socket, as the records that control.h describes. Pages
 * of zeros are left out. These fail with -1 and errno. */
#pragma once

#include "vmm/monitor/machine.h"

/* The scratch disk, the memory, then `size` bytes of machine state from snapshot_capture(). */
MUST_CHECK int dump_guest(struct machine *machine, const uint8_t *state, size_t size, int stream);
/* The end record. `cause` is the errno with which the save failed, or 0. */
MUST_CHECK int dump_end(int stream, int cause);
