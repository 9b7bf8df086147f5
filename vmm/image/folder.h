/* Reads a folder for the converter, which can open nothing. No file's content is parsed here. */
#pragma once

#include "vmm/base/error.h"
#include "vmm/image/meter.h"

/* Sets *fd to the regular file `name` within the folder, or to -1 if there is none. A link that
 * leads out of the folder is not followed. */
MUST_CHECK int folder_open(int folder, const char *name, int *fd, struct error *err);

/*
 * Sends the folder down `socket` as a pax archive. Links are never followed, sockets are left out,
 * and mount points stay empty. Files owned by our own user or group become root's. If the reader
 * closes early, this stops and succeeds, since the reader reports the error.
 */
MUST_CHECK int folder_pack(int folder, int socket, struct meter *meter,
                           void (*notice)(const char *message), struct error *err);
