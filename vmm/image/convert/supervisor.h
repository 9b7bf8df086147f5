/* What the converter can ask of the supervisor. */
#pragma once

#include "vmm/image/protocol.h"

/* Sends IMAGE_OPEN or IMAGE_PACK, and sets *fd to the file, or to -1 if there is none. */
MUST_CHECK int supervisor_ask(enum image_message_type type, const char *name, int *fd,
                              struct error *err);

/* Sets *fd to a stored layer, by its index among those that the request counts. */
MUST_CHECK int supervisor_open_layer(size_t index, int *fd, struct error *err);
/* Hands over the next `size` bytes of the output, as a layer on top of `below` others. */
MUST_CHECK int supervisor_add_layer(size_t below, uint64_t size, struct error *err);

/* Starts counting progress towards `total` bytes; 0 if that is unknown. Until then, none is sent.
 */
void supervisor_expect(uint64_t total);
void supervisor_advance(uint64_t bytes);
