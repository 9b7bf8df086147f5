/* Runs a sandbox in the foreground: its standard streams, terminal, signals and final report. */
#pragma once

#include "vmm/cli/run_options.h"
#include "vmm/sandbox/run.h"

/*
 * Calls run_options_open(), then runs the sandbox on this process's standard streams. A request
 * that has `input_data` uses that in place of stdin. From here on, SIGINT, SIGTERM, SIGHUP and
 * SIGQUIT cancel the run. The process then dies of the signal, in run_console_report() or after one
 * second, whichever comes first.
 */
void run_console_start(struct run_options *options, struct sandbox_result *result);

/* The first part of that, for a command that starts no sandbox: the streams, the host's paths and
 * the signals. It wakes the request's `within`, if that is idle. */
MUST_CHECK int run_console_prepare(struct run_options *options, struct error *err);
/* Call after that, to carry out a request that has `within`. */
void run_console_within(const struct run_options *options, struct sandbox_result *result);

/* Prints the result, as JSON or as messages for what went wrong, and returns the exit status. */
int run_console_report(const struct run_options *options, const struct sandbox_result *result);
/* The last part of that, for a command with a report of its own. */
void run_console_die_if_signalled(void);
/* Lists on stderr the paths that the copies skipped. run_console_report() includes this. */
void run_console_print_skipped(const struct run_options *options,
                               const struct sandbox_result *result);
