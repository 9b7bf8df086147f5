/* What the converter can ask of the supervisor. */
#pragma once

#include "vmm/image/protocol.h"

/* Sends IMAGE_OPEN or IMAGE_PACK, and sets *fd to the file, or to -1 if there is none. */
MUST_CHECK int supervisor_ask(enum image_message_type type, const char *name, int *fd,
                              struct error *err);

/* Starts counting progress towards `total` bytes; 0 if that is unknown. Until then, none is sent.
 */
void supervisor_expect(uint64_t total);
void supervisor_advance(uint64_t bytes);
