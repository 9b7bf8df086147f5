/* The architecture-specific settings of the engines. Each architecture's folder defines them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "vmm/engine/engine.h"

/* The kernel's command line under every engine. */
extern const char arch_command_line[];

/* ELF's number for the architecture, which a snapshot records. */
extern const uint32_t arch_elf_machine;

/* The name of the processor feature that KVM needs, for error messages. */
extern const char arch_virtualisation[];

struct arch_qemu {
    const char *program;
    const char *package; /* Debian's */
    const char *machine; /* the value of -machine */
    const char *cpu;     /* the value of -cpu */
    bool reverses_disks; /* the last disk among QEMU's arguments is the guest's first */
    const char *kvm_cpu; /* the value of -cpu when QEMU runs on KVM */
};
extern const struct arch_qemu arch_qemu;

/* The whole command line for an emulated guest. */
void arch_emulated_command_line(char *line, size_t size, const struct vm_spec *spec);
