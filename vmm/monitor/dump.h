/* Sends a paused guest to a blocking stream socket, as the records that control.h describes. */
#pragma once

#include "vmm/monitor/machine.h"

/* These two fail with -1 and errno. The second also sends `size` bytes of machine state from
 * snapshot_capture(). */
MUST_CHECK int dump_disk(struct virtio_block *disk, int stream);
MUST_CHECK int dump_memory(const struct machine *machine, const uint8_t *state, size_t size,
                           int stream);

/* Ends a save, which has failed with errno unless it was `sent`. Then waits until the reader closes
 * the stream; to pause the sandbox, the reader has this process killed instead. Fails only if the
 * host has lost part of the disk. */
MUST_CHECK int dump_end(const struct virtio_block *disk, int stream, bool sent, struct error *err);
