/*
 * `mayfly serve --private`: a server for the one program that started it.
 *
 * The process forks. The child is the server. The parent, the watchdog, stops it when the program
 * ends or standard input becomes readable, and then removes whatever it has left. The server cannot
 * do that itself: it is confined, and it may be killed.
 */
#pragma once

#include "vmm/server/listener.h"
#include "vmm/server/options.h"

/* Makes the server's two keys, and sets the options that --private implies. With `--policy -`, it
 * reads the policy from a line of standard input. */
MUST_CHECK int private_configure(struct serve_options *options, struct error *err);
/* Chooses a socket unless --listen was given, and forks. Returns only in the server. Call it once
 * the tenants are loaded, with the signals that stop the server blocked, and before any thread.
 * Once the server has gone, the watchdog calls `forget` to delete what an API stored for its key.
 */
MUST_CHECK int private_start_watchdog(struct serve_options *options,
                                      void (*forget)(const struct tenant *), struct error *err);

/* The program waits for one of these two, as a line of JSON on standard output. */
void private_report_ready(const struct listener *listener);
void private_report_failure(const struct error *err);
