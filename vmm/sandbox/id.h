/* A sandbox's id is random bytes in hex. The size leaves room for a front end to add a prefix. */
#pragma once

#define SANDBOX_ID_BYTES 16
#define SANDBOX_ID_SIZE 64
