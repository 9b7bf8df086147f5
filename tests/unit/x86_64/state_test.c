/* What a save and a restore ask of KVM, with the test as KVM. */
#include "tests/unit/unit.h"

#include <errno.h>
#include <stdarg.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/monitor/arch.h"

#define EFER_OF_LINUX 0xd01
#define EFER_SVME 0x1000

static const struct monitor_config config = {MONITOR_CLONE, .cpus = 1};
static struct machine machine = {.config = &config};
static struct error err;
static struct {
    struct kvm_sregs sregs;
    struct kvm_vcpu_events events;
    bool apic_was_read;
} kvm;

/* Takes the place of the C library's. This host has no XSAVE. */
int ioctl(UNUSED int fd, unsigned long request, ...) /* NOLINT(readability-inconsistent-*) */
{
    va_list arguments;

    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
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
    kvm.sregs.efer = EFER_OF_LINUX;
    machine.vcpus[0].machine = &machine;
    return dup2(memfd_create("snapshot", MFD_CLOEXEC), MONITOR_FD_TEMPLATE) < 0;
}

static int save_and_restore(void)
{
    static uint8_t saved[ARCH_STATE_MAX];
    const ssize_t size = arch_save(&machine, saved, &err);

    assert_true(size > 0);
    assert_int_equal(fd_write_at(MONITOR_FD_TEMPLATE, saved, (size_t)size, 0), 0);
    assert_true(kvm.apic_was_read);
    return arch_restore(&machine, 0, &err);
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
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
