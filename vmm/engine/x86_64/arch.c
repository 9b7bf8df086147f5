#include "vmm/engine/arch.h"

#include <elf.h>
#include <inttypes.h>
#include <stdio.h>
#include <x86intrin.h>

#include "vmm/base/clock.h"

/*
 * loglevel=1: only a panic, or the agent's last words, reach the console.
 * panic, reboot: a panic or an oops ends the VM at once, by a triple fault.
 * tsc=reliable: the clock watchdog would take a restore for a broken TSC.
 * swiotlb=noforce: no 64 MiB bounce buffer in guests with memory above 4 GiB.
 * rcu_expedited: mounts and control groups do not wait out idle grace periods.
 */
const char arch_command_line[] =
    "mayfly.guest=1 loglevel=1 earlyprintk=ttyS0,keep panic=-1 oops=panic reboot=t tsc=reliable "
    "no_timer_check swiotlb=noforce rcupdate.rcu_expedited=1";

const uint32_t arch_elf_machine = EM_X86_64;

const char arch_virtualisation[] = "VT-x or AMD-V";

const struct arch_qemu arch_qemu = {
    .program = "qemu-system-x86_64",
    .package = "qemu-system-x86",
    .machine = "microvm,acpi=off,x-option-roms=off,memory-backend=ram",
    /* Without SVM, QEMU would also drop the leaves that give the name and the caches. */
    .cpu = "max,-svm,-la57,xlevel=0x80000008",
    .kvm_cpu = "host,-vmx,-svm,pmu=off",
};

struct clock_sample {
    uint64_t ticks;
    int64_t time;
};

/* The best of a few tries, in case this thread is preempted between the two clocks. */
static struct clock_sample read_both_clocks(void)
{
    struct clock_sample best = {0};
    uint64_t narrowest = UINT64_MAX;

    for (int i = 0; i < 8; i++) {
        uint64_t before = __rdtsc();
        int64_t time = clock_now();
        uint64_t width = __rdtsc() - before;

        if (width < narrowest) {
            narrowest = width;
            best = (struct clock_sample){before + width / 2, time};
        }
    }
    return best;
}

/* An emulated guest reads the host's TSC, but is too unsteady to measure its rate. */
static uint64_t measure_tsc_khz(void)
{
    const struct timespec pause = {.tv_nsec = 2 * MILLISECOND};
    struct clock_sample first = read_both_clocks();

    nanosleep(&pause, NULL);
    struct clock_sample last = read_both_clocks();
    return (uint64_t)((double)(last.ticks - first.ticks) * 1e6 / (double)(last.time - first.time));
}

/*
 * noreplace-smp: patching out each lock prefix is slow to emulate, and gains nothing there.
 * noapictimer: calibrating that timer takes a third of the boot, and one CPU can use the PIT.
 * But that wakes an idle guest 36 times a second.
 */
void arch_emulated_command_line(char *line, size_t size, const struct vm_spec *spec)
{
    snprintf(line, size, "%s tsc_early_khz=%" PRIu64 " noreplace-smp%s", arch_command_line,
             measure_tsc_khz(), spec->vm_size.cpus == 1 && !spec->may_idle ? " noapictimer" : "");
}
