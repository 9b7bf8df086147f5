/*
 * Runs several poll loops in one thread, on a simulated clock, so that a test of them is repeatable
 * and never sleeps. The linker redirects poll() and clock_gettime() here.
 *
 * A task runs until its poll() would wait. When the test itself would wait, the tasks run, and then
 * the clock jumps to the next deadline. A wait that can never end aborts, and so does a busy loop.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Adds a task, which first runs when the test next waits. */
void scheduler_start(void (*body)(void));
bool scheduler_has_tasks(void);

/* Lets `span` pass, and returns when every task waits. With 0, the clock stands still. */
void scheduler_run(int64_t span);

#define check(condition) ((condition) ? (void)0 : check_failed(__FILE__, __LINE__, #condition))
_Noreturn void check_failed(const char *file, int line, const char *condition);
