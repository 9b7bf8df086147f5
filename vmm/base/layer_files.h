/*
 * The open layers of an image (layer_stack.h). A flat image has none, and then the pointer is NULL.
 *
 * A set never changes, and is counted, so threads can share it. All that open one image share one
 * set. So a server's queued requests cost it no descriptors for their layers. The files' offsets
 * are shared too: read them only with pread().
 */
#pragma once

#include "vmm/base/layer_stack.h"
#include "vmm/base/message.h"

struct layer_files {
    size_t count;
    int fds[LAYERS_MAX]; /* read-only, from the bottom up */
};

/* Opens the layers that `root` lists, each by its layer_name() in `folder`. If one is missing, it
 * fails with ERROR_IMAGE_NOT_FOUND, and if one has the wrong size, with ERROR_BAD_IMAGE. If too
 * many of this process's descriptors are layers already, it fails with ERROR_OVERLOADED. */
MUST_CHECK int layer_files_open(const struct layer_files **layers, int root, int folder,
                                struct error *err);
/* Returns another reference to the set, or NULL for NULL. */
const struct layer_files *layer_files_hold(const struct layer_files *layers);
/* Leaves NULL. The last reference closes the files. */
void layer_files_release(const struct layer_files **layers);
#define SCOPED_LAYERS SCOPED(layer_files_release)

static inline size_t layer_files_count(const struct layer_files *layers)
{
    return layers ? layers->count : 0;
}

/* Sends a message with `fds`, and then as many as the layers need, on a blocking SOCK_SEQPACKET
 * socket. Both are borrowed. These two fail with -1 and errno, which is EPIPE at the socket's end.
 */
MUST_CHECK int layer_files_send(int socket, const struct message_fds *fds,
                                const struct layer_files *layers);
/* Nothing about the files is checked. The caller closes `fds`, even after a failure. */
MUST_CHECK int layer_files_receive(int socket, struct message_fds *fds,
                                   const struct layer_files **layers);
