#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "vmm/base/fd.h"
#include "vmm/monitor/arch.h"
#include "vmm/monitor/x86_64/cpuid.h"
#include "vmm/monitor/x86_64/layout.h"
#include "vmm/monitor/x86_64/mp_table.h"
#include "vmm/monitor/x86_64/msr.h"
#include "vmm/monitor/x86_64/pvh.h"

#define START_INFO_MAGIC 0x336ec578
#define MEMORY_RAM 1
#define PAGE (4 * KIB)
#define CR0_PROTECTED 0x11 /* PE, and ET which is always set */
#define FAST_STRINGS 1

/* KVM takes a TSC that is set within a second of its present value for an attempt to synchronise
 * vCPUs, and ignores it. Starting far from zero keeps a young template's TSC from being ignored. */
#define FIRST_TSC (UINT64_C(1) << 38)

/* What the kernel finds at BOOT_INFO_ADDRESS: Xen's hvm_start_info, and all that it points to. */
struct boot_info {
    uint32_t magic, version, flags, module_count;
    uint64_t modules_address, command_line_address, rsdp_address, map_address;
    uint32_t map_count, reserved;

    struct {
        uint64_t address, size, command_line_address, reserved;
    } initramfs;
    struct map_entry {
        uint64_t address, size;
        uint32_t type, reserved;
    } map[GUEST_REGIONS_MAX + 1];
    char command_line[1024];
};

/* At the top of low memory, clear of what the kernel allocates just past its end. */
static int load_initramfs(const struct guest_memory *memory, const struct pvh_kernel *kernel,
                          struct boot_info *info, struct error *err)
{
    const struct guest_region *low = &memory->regions[0];
    struct stat file;

    if (fstat(MONITOR_FD_INITRAMFS, &file) < 0)
        return fail_errno(err, "cannot load the initramfs");
    uint64_t size = (uint64_t)file.st_size;
    if (kernel->end.value > low->size || roundup(size, PAGE) > low->size - kernel->end.value)
        return fail(err, ERROR_HOST_ERROR, "the initramfs does not fit in the guest's memory");
    info->module_count = size > 0;
    info->initramfs.address = low->size - roundup(size, PAGE);
    info->initramfs.size = size;
    if (fd_read_at(MONITOR_FD_INITRAMFS, low->host + info->initramfs.address, size, 0) < 0)
        return fail_errno(err, "cannot load the initramfs");
    return 0;
}

static void describe_machine(const struct machine *machine, struct boot_info *info)
{
    info->map[info->map_count++] = (struct map_entry){0, MP_TABLE_ADDRESS, MEMORY_RAM, 0};
    for (unsigned i = 0; i < machine->memory.count; i++) {
        const struct guest_region *region = &machine->memory.regions[i];
        uint64_t skipped = i == 0 ? HIGH_MEMORY_ADDRESS : 0;

        info->map[info->map_count++] = (struct map_entry){region->start.value + skipped,
                                                          region->size - skipped, MEMORY_RAM, 0};
    }

    char *line = info->command_line;
    size_t room = sizeof(info->command_line);
    size_t used = (size_t)snprintf(line, room, "%s", machine->config->command_line);
    for (unsigned i = 0; i < DEVICE_COUNT && used < room; i++)
        used += (size_t)snprintf(line + used, room - used, " virtio_mmio.device=%d@%#x:%u",
                                 VIRTIO_MMIO_WINDOW, DEVICE_ADDRESS + i * VIRTIO_MMIO_WINDOW,
                                 FIRST_DEVICE_LINE + i);
}

/* The kernel enables the same components itself. But KVM under QEMU's emulation does not see it do
 * so, reports too small a save area, and leaves the kernel without XSAVE and AVX. */
static int enable_xsave(const struct vcpu *vcpu, const struct cpuid_table *cpuid, struct error *err)
{
    const struct kvm_xcrs xcrs = {.nr_xcrs = 1, .xcrs[0].value = cpuid_xsave_components(cpuid)};

    return xcrs.xcrs[0].value ? kvm_call(vcpu->fd, KVM_SET_XCRS, &xcrs, err) : 0;
}

int arch_identify_vcpus(struct machine *machine, struct error *err)
{
    struct cpuid_table host = {.count = CPUID_ENTRIES_MAX};
    struct cpuid_table guest;

    if (kvm_call(MONITOR_FD_KVM, KVM_GET_SUPPORTED_CPUID, &host, err) < 0)
        return -1;
    for (unsigned i = 0; i < machine->config->cpus; i++) {
        cpuid_for_guest(&host, i, machine->config->cpus, &guest);
        if (kvm_call(machine->vcpus[i].fd, KVM_SET_CPUID2, &guest, err) < 0 ||
            enable_xsave(&machine->vcpus[i], &guest, err) < 0)
            return -1;
    }
    return 0;
}

static int set_up_vcpus(struct machine *machine, struct error *err)
{
    const struct msr_list msrs = {
        .count = 2,
        .entries = {{.index = MSR_TSC, .data = FIRST_TSC},
                    {.index = MSR_MISC_ENABLE, .data = FAST_STRINGS}},
    };

    if (arch_identify_vcpus(machine, err) < 0)
        return -1;
    for (unsigned i = 0; i < machine->config->cpus; i++) {
        if (msr_set(&machine->vcpus[i], &msrs, err) < 0)
            return -1;
    }
    return 0;
}

/* PVH enters in flat 32-bit protected mode, without paging. The kernel wakes the other vCPUs. */
static int point_at_entry(const struct vcpu *vcpu, uint32_t entry, struct error *err)
{
    const struct kvm_segment code = {
        .limit = UINT32_MAX, .selector = 8, .type = 11, .present = 1, .db = 1, .s = 1, .g = 1};
    const struct kvm_segment data = {
        .limit = UINT32_MAX, .selector = 16, .type = 3, .present = 1, .db = 1, .s = 1, .g = 1};
    const struct kvm_regs regs = {.rip = entry, .rbx = BOOT_INFO_ADDRESS, .rflags = 2};
    struct kvm_sregs sregs;

    if (kvm_call(vcpu->fd, KVM_GET_SREGS, &sregs, err) < 0)
        return -1;
    sregs.cs = code;
    sregs.ds = sregs.es = sregs.fs = sregs.gs = sregs.ss = data;
    sregs.tr = (struct kvm_segment){.limit = 0x67, .selector = 24, .type = 11, .present = 1};
    sregs.cr0 = CR0_PROTECTED;
    sregs.cr4 = 0;
    if (kvm_call(vcpu->fd, KVM_SET_SREGS, &sregs, err) < 0)
        return -1;
    return kvm_call(vcpu->fd, KVM_SET_REGS, &regs, err);
}

int arch_boot(struct machine *machine, struct error *err)
{
    /* There is at least 1 MiB of it. */
    uint8_t *base_memory = machine->memory.regions[0].host;
    struct pvh_kernel kernel;
    struct boot_info info = {
        .magic = START_INFO_MAGIC,
        .version = 1,
        .modules_address = BOOT_INFO_ADDRESS + offsetof(struct boot_info, initramfs),
        .command_line_address = BOOT_INFO_ADDRESS + offsetof(struct boot_info, command_line),
        .map_address = BOOT_INFO_ADDRESS + offsetof(struct boot_info, map),
    };

    if (pvh_load(MONITOR_FD_KERNEL, &machine->memory, &kernel, err) < 0 ||
        load_initramfs(&machine->memory, &kernel, &info, err) < 0)
        return -1;
    describe_machine(machine, &info);
    memcpy(base_memory + BOOT_INFO_ADDRESS, &info, sizeof(info));
    mp_table_write(base_memory + MP_TABLE_ADDRESS, machine->config->cpus);

    if (set_up_vcpus(machine, err) < 0)
        return -1;
    return point_at_entry(&machine->vcpus[0], kernel.entry, err);
}
