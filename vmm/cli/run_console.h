/* A task in the foreground of a command line: its streams, its terminal, signals, and the report.
 */
#pragma once

#include "vmm/cli/run_options.h"
#include "vmm/supervisor/supervisor.h"

/*
 * Opens the options' places and runs the task on this process's standard streams, unless the
 * request brings its own `input_data`. From here on INT, TERM, HUP and QUIT cancel the task, and
 * end the process: in run_console_report(), or after a second at most.
 */
void run_console_start(struct run_options *options, struct sandbox_result *result);

/* Prints the result, as JSON or as messages for what went wrong, and returns the exit status. */
int run_console_report(const struct run_options *options, const struct sandbox_result *result);
/* The part of that report that names, on stderr, what the copies left out. */
void run_console_print_skipped(const struct run_options *options,
                               const struct sandbox_result *result);
