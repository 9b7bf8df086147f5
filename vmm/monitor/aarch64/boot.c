/*
 * Nothing here cleans a cache, though the guest starts with its own off. KVM does that for each
 * page as the guest first touches it, which is after everything has been loaded.
 */
#include <sys/stat.h>

#include "vmm/base/fd.h"
#include "vmm/monitor/aarch64/device_tree.h"
#include "vmm/monitor/aarch64/image.h"
#include "vmm/monitor/aarch64/registers.h"
#include "vmm/monitor/arch.h"

#define LARGEST_PAGE (64 * KIB)

/* KVM's reset has left the first vCPU at EL1, with interrupts masked. The kernel wakes the rest. */
static int point_at_entry(const struct vcpu *vcpu, struct guest_address entry,
                          struct guest_address tree, struct error *err)
{
    if (register_set(vcpu, CORE_REGISTER(regs.pc), &entry.value, err) < 0)
        return -1;
    return register_set(vcpu, CORE_REGISTER(regs.regs[0]), &tree.value, err);
}

/* The tree and the initramfs follow the kernel, which must be near the latter. */
int arch_boot(struct machine *machine, struct error *err)
{
    struct kernel_image kernel;
    struct stat file;

    if (kernel_image_load(MONITOR_FD_KERNEL, &machine->memory, &kernel, err) < 0)
        return -1;
    if (fstat(MONITOR_FD_INITRAMFS, &file) < 0)
        return fail_errno(err, "cannot load the initramfs");

    const struct guest_address tree_address = {roundup(kernel.end.value, LARGEST_PAGE)};
    const uint64_t tree_room = roundup(DEVICE_TREE_SIZE_MAX, LARGEST_PAGE);
    const uint64_t size = (uint64_t)file.st_size;
    uint8_t *tree = guest_memory_at(&machine->memory, tree_address, tree_room + size);
    if (!tree)
        return fail(err, ERROR_HOST_ERROR, "the initramfs does not fit in the guest's memory");

    const struct guest_region initramfs = {
        {tree_address.value + tree_room}, size, tree + tree_room};
    if (fd_read_at(MONITOR_FD_INITRAMFS, initramfs.host, size, 0) < 0)
        return fail_errno(err, "cannot load the initramfs");
    if (device_tree_write(tree, machine->config, &initramfs, err) < 0 ||
        arch_identify_vcpus(machine, err) < 0)
        return -1;
    return point_at_entry(&machine->vcpus[0], kernel.entry, tree_address, err);
}
