/* What the engines that use QEMU have in common. */
#pragma once

#include <limits.h>

#include "vmm/base/message.h"
#include "vmm/engine/monitor.h"

/* QEMU's address space beyond guest memory: its code, its threads' stacks and heaps, and translated
 * code. Most is never touched. */
#define QEMU_ADDRESS_SPACE (8 * GIB)

/* QEMU's libraries and firmware. */
#define QEMU_READABLE                                                                              \
    "/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/share/qemu",               \
        "/usr/share/seabios", "/usr/local/share/qemu"

MUST_CHECK int qemu_find(char program[PATH_MAX], struct error *err);

/* The values of -device, which use the character devices "root", "scratch", "volumes" and "vsock".
 * QEMU holds no disk itself, since it would turn a failed write into an I/O error and let the guest
 * go on. */
const char *qemu_disk(unsigned position);
#define QEMU_VSOCK "vhost-user-vsock-device,chardev=vsock"

/* Starts the monitor that serves those devices. `sockets` lead to QEMU: its console, then each
 * device by enum device_index. Every descriptor is borrowed. */
MUST_CHECK int qemu_start_monitor(const struct vm_spec *spec, int scratch,
                                  const struct message_fds *sockets, struct monitor *monitor,
                                  struct error *err);
