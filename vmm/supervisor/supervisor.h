/*
 * The supervisor: one process for each sandbox, with one thread and one poll loop. It starts the
 * VM, confines itself, and then serves the control protocol (vmm/sandbox/control.h) and keeps the
 * sandbox's deadlines. vmm/sandbox/launch.h says how it is started.
 */
#pragma once

/* Serves one sandbox, on the descriptors in launch.h. Returns the process's exit status. */
int supervisor_main(void);
