/*
 * Remembers that a file's checksums were right, so that twenty forks do not each read all of it.
 *
 * The stamp is the file's time of modification, whose nanoseconds are set to a hash of the file's
 * identity, its checksum and the host's boot. So it is lost by any write, by a copy and by a
 * reboot. It also expires after a day. Where it cannot be set, the file is read every time.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

void check_stamp_set(int file, uint32_t checksum);
bool check_stamp_holds(int file, uint32_t checksum);
