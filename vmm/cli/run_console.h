/* A task in the foreground of a command line: its streams, its terminal, signals, and the report.
 */
#pragma once

#include "vmm/cli/run_options.h"
#include "vmm/supervisor/supervisor.h"

/*
 * Opens the options' places and runs the task on this process's standard streams, unless the
 * request brings its own `input_data`. From here on INT, TERM, HUP and QUIT cancel the task, and
 * end the process: in task_console_report(), or after a second at most.
 */
void task_console_run(struct task_options *options, struct sandbox_result *result);

/* Prints the result, as JSON or as messages for what went wrong, and returns the exit status. */
int task_console_report(const struct task_options *options, const struct sandbox_result *result);
/* The part of that report that names, on stderr, what the copies left out. */
void task_console_print_skipped(const struct task_options *options,
                                const struct sandbox_result *result);
