#pragma once

#include "vmm/base/error.h"

/* Blocks SIGINT, SIGTERM and SIGHUP, and returns a signalfd for them. Also ignores SIGPIPE. Call it
 * before starting threads, so that they inherit the signal mask. */
MUST_CHECK int stop_signals_watch(struct error *err);
