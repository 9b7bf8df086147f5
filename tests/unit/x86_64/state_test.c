/* What a save and a restore ask of KVM, with the test as KVM. */
#include "tests/unit/unit.h"

#include <errno.h>
#include <stdarg.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>
#include <zlib.h>

#include "vmm/base/fd.h"
#include "vmm/monitor/arch.h"
#include "vmm/monitor/snapshot.h"
#include "vmm/monitor/x86_64/cpuid.h"
#include "vmm/monitor/x86_64/platform.h"

#define EFER_OF_LINUX 0xd01
#define EFER_SVME 0x1000

static struct monitor_config config;
static struct machine machine = {.config = &config};
static struct error err;
static struct {
    struct kvm_sregs sregs;
    struct kvm_vcpu_events events;
    bool apic_was_read;
    bool marks; /* it fills each answer with the request's number */
    struct kvm_cpuid_entry2 leaf;
    int tsc_khz;
} kvm;

/* Takes the place of the C library's. This host has no XSAVE. */
int ioctl(UNUSED int fd, unsigned long request, ...) /* NOLINT(readability-inconsistent-*) */
{
    va_list arguments;

    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    if (kvm.marks && _IOC_DIR(request) == _IOC_READ)
        memset(argument, (int)_IOC_NR(request), _IOC_SIZE(request));
    if (kvm.marks)
        return 1;
    if (request == KVM_GET_CPUID2) {
        ((struct cpuid_table *)argument)->count = 1;
        ((struct cpuid_table *)argument)->entries[0] = kvm.leaf;
    }
    if (request == KVM_SET_TSC_KHZ)
        kvm.tsc_khz = (int)(uintptr_t)argument;
    if (request == KVM_GET_TSC_KHZ)
        return kvm.tsc_khz;
    if (request == KVM_GET_SREGS)
        memcpy(argument, &kvm.sregs, sizeof(kvm.sregs));
    if (request == KVM_SET_SREGS)
        memcpy(&kvm.sregs, argument, sizeof(kvm.sregs));
    if (request == KVM_GET_VCPU_EVENTS)
        memcpy(argument, &kvm.events, sizeof(kvm.events));
    kvm.apic_was_read |= request == KVM_GET_LAPIC;
    /* With APICv, that order can lose the timer. */
    assert_false(request == KVM_GET_MSRS && kvm.apic_was_read);
    errno = EINVAL;
    return request == KVM_SET_XCRS ? -1 : 0;
}

static int set_up(UNUSED void **state)
{
    memset(&kvm, 0, sizeof(kvm));
    config = (struct monitor_config){MONITOR_CLONE, .cpus = 1, .has_snapshot = true};
    platform_scales_tsc = false;
    kvm.sregs.efer = EFER_OF_LINUX;
    machine.vcpus[0].machine = &machine;
    return dup2(memfd_create("snapshot", MFD_CLOEXEC), MONITOR_FD_SNAPSHOT) < 0;
}

static void save(void)
{
    static uint8_t saved[ARCH_STATE_MAX];
    const ssize_t size = arch_save(&machine, saved, &err);

    assert_true(size > 0);
    assert_int_equal(fd_write_at(MONITOR_FD_SNAPSHOT, saved, (size_t)size, 0), 0);
    assert_true(kvm.apic_was_read);
}

static int save_and_restore(void)
{
    save();
    return arch_restore(&machine, 0, &err);
}

static enum error_code restore(void)
{
    return arch_restore(&machine, 0, &err) < 0 ? err.code : ERROR_NONE;
}

/* If this has to change, version 1 of the snapshot format has: see docs/snapshot-format.md. */
static void the_layout_of_version_1_is_kept(UNUSED void **state)
{
    /* Static, so that their padding is zeros. */
    static const struct platform board = {{{1, 2}, 3, 4, 5}, 6, 7};
    static const struct virtio_mmio_state device = {
        1, 2, 3, 4, 5, 6, {{{8, {9}, {10}, {11}}, 1, 0}}};
    struct virtio_device idle = {.ops = &(struct virtio_device_ops){.queue_count = 1}};
    const uint8_t *saved;

    kvm.marks = true;
    config = (struct monitor_config){.cpus = 1, .memory = GIB, .disk = MIB};
    memcpy(&platform, &board, sizeof(board));
    for (size_t i = 0; i < DEVICE_COUNT; i++) {
        machine.devices[i].mmio.device = &idle;
        memcpy(&machine.devices[i].mmio.state, &device, sizeof(device));
    }
    machine.vsock.opened = 12;
    const ssize_t size = snapshot_capture(&machine, &saved, &err);
    assert_int_equal(size, 26432);
    assert_int_equal(crc32_z(0, saved, (size_t)size), 0x7eb2f2f5);
    /* The guest's kernel remembers where its devices are. */
    assert_true(DEVICE_ROOT == 0 && DEVICE_SCRATCH == 1 && DEVICE_VSOCK == 2 &&
                DEVICE_VOLUMES == 3);
    assert_int_equal(arch_device_base.value, 0xd0000000);
    assert_int_equal(FIRST_DEVICE_LINE, 5);
    assert_int_equal(HOLE_ADDRESS, 3 * GIB);
}

static void a_processor_may_have_more_features_but_not_fewer(UNUSED void **state)
{
    const uint32_t avx2 = 1U << 5, avx512 = 1U << 16;

    kvm.leaf = (struct kvm_cpuid_entry2){.function = 7, .ebx = avx2};
    save();
    kvm.leaf.ebx = avx2 | avx512;
    assert_int_equal(restore(), ERROR_NONE);
    kvm.leaf.ebx = avx512;
    assert_int_equal(restore(), ERROR_INCOMPATIBLE_SNAPSHOT);
    assert_contains(err.message, "CPUID 0x7, EBX 0x20");
}

static void a_processor_of_another_maker_is_refused(UNUSED void **state)
{
    kvm.leaf.ebx = 0x756e6547; /* "Genu" */
    save();
    kvm.leaf.ebx = 0x68747541; /* "Auth" */
    assert_int_equal(restore(), ERROR_INCOMPATIBLE_SNAPSHOT);
}

static void a_tsc_of_another_rate_is_scaled_or_refused(UNUSED void **state)
{
    kvm.tsc_khz = 3000000;
    save();
    kvm.tsc_khz = 3000900;
    assert_int_equal(restore(), ERROR_NONE);
    kvm.tsc_khz = 2500000;
    assert_int_equal(restore(), ERROR_INCOMPATIBLE_SNAPSHOT);
    platform_scales_tsc = true;
    assert_int_equal(restore(), ERROR_NONE);
    assert_int_equal(kvm.tsc_khz, 3000000);
}

static void the_apic_returns_to_its_address(UNUSED void **state)
{
    kvm.sregs.apic_base = 0x12345c00;
    assert_int_equal(save_and_restore(), 0);
    assert_int_equal(kvm.sregs.apic_base, 0xfee00d00);
}

static void nested_virtualisation_is_refused(UNUSED void **state)
{
    kvm.sregs.efer |= EFER_SVME;
    assert_int_equal(save_and_restore(), -1);
}

static void system_management_mode_is_refused(UNUSED void **state)
{
    kvm.events.smi.pending = 1;
    assert_int_equal(save_and_restore(), -1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(the_apic_returns_to_its_address, set_up),
        cmocka_unit_test_setup(nested_virtualisation_is_refused, set_up),
        cmocka_unit_test_setup(system_management_mode_is_refused, set_up),
        cmocka_unit_test_setup(the_layout_of_version_1_is_kept, set_up),
        cmocka_unit_test_setup(a_processor_may_have_more_features_but_not_fewer, set_up),
        cmocka_unit_test_setup(a_processor_of_another_maker_is_refused, set_up),
        cmocka_unit_test_setup(a_tsc_of_another_rate_is_scaled_or_refused, set_up),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
