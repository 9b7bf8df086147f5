#pragma once

#include "vmm/base/error.h"

/* Returns a descriptor that becomes readable on SIGINT, SIGTERM or SIGHUP, which then do nothing
 * else, and ignores SIGPIPE. Call it before making threads, which inherit that. */
MUST_CHECK int stop_signals_watch(struct error *err);
