#include "vmm/engine/arch.h"

#include <elf.h>
#include <stdio.h>

/*
 * loglevel=1: only a panic, or the agent's last words, reach the console.
 * earlycon, keep_bootcon, console: the early console is the only one, under every engine.
 * panic: a panic or an oops ends the VM at once, by PSCI.
 * mitigations=off: the boundary is the VM, not the guest's kernel.
 * swiotlb=noforce: no bounce buffer.
 * rcu_expedited: mounts and control groups do not wait out idle grace periods.
 */
const char arch_command_line[] =
    "mayfly.guest=1 loglevel=1 earlycon=pl011,0x9000000 keep_bootcon console=null panic=-1 "
    "oops=panic mitigations=off swiotlb=noforce rcupdate.rcu_expedited=1";

const uint32_t arch_elf_machine = EM_AARCH64;

const char arch_virtualisation[] = "EL2";

const struct arch_qemu arch_qemu = {
    .program = "qemu-system-aarch64",
    .package = "qemu-system-arm",
    .machine = "virt,gic-version=3,its=off,acpi=off,memory-backend=ram",
    /* "max" has SVE and pointer authentication, which are slow to emulate. */
    .cpu = "neoverse-n1,pmu=off",
    .kvm_cpu = "host,pmu=off",
    .reverses_disks = true,
};

void arch_emulated_command_line(char *line, size_t size, const struct vm_spec *spec)
{
    (void)spec;
    snprintf(line, size, "%s", arch_command_line);
}
