/* The snapshot and the layers that a VM starts from. The engine has checked a snapshot's checksums
 * and indexes, but what its pages and its machine's state say is hostile. */
#pragma once

#include <stdbool.h>

#include "virtio/queue.h"
#include "vmm/monitor/control.h"

struct saved_pages {
    const struct saved_extent *extents;
    size_t count;
};

/* With no snapshot they are empty, unless saved_list_disk() is called. */
extern struct saved_pages saved_disk;
extern struct saved_pages saved_memory;
extern struct saved_pages saved_root; /* empty for a flat image: see vmm/engine/root_disk.h */

/* Loads the three indexes. */
MUST_CHECK int saved_open(const struct monitor_config *config, struct error *err);

/* Makes saved_disk list where a sparse file has data in its first `size` bytes, so that a save need
 * not seek once the monitor is jailed. Fails with -1 and errno. */
MUST_CHECK int saved_list_disk(int fd, uint64_t size);

/* The first extent that ends after `offset`, or NULL. */
const struct saved_extent *saved_find(const struct saved_pages *pages, uint64_t offset);

/* The snapshot's disk and the layers' disk, which are zeros between their extents. These use only
 * calls that every filter allows, and fail with -1 and errno. */
MUST_CHECK int saved_read_disk(uint64_t offset, struct virtio_span data);
MUST_CHECK int saved_read_root(uint64_t offset, struct virtio_span data);

/* Reads from `offset` in the machine's state: the snapshot's, or with none the template's. */
MUST_CHECK int saved_read_state(const struct monitor_config *config, void *data, size_t size,
                                uint64_t offset, struct error *err);

static inline bool has_template(const struct monitor_config *config)
{
    return config->mode == MONITOR_CLONE && !config->lacks_template;
}

/* For a machine's state that this host's processor cannot take. The text says how they differ. */
#define fail_processor(err, ...) fail(err, ERROR_INCOMPATIBLE_SNAPSHOT, __VA_ARGS__)
