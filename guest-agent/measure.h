#pragma once

#include "vmm/protocol/protocol.h"

/* How much of its memory and disk the guest uses. What cannot be read is 0. */
struct guest_usage measure_usage(void);
