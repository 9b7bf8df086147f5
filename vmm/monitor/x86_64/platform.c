#include "vmm/monitor/x86_64/platform.h"

#include <string.h>
#include <sys/ioctl.h>

#include "vmm/monitor/arch.h"
#include "vmm/monitor/report.h"

/* Linux reserves the first 16 interrupt numbers, which the kernel's command line gives to our
 * devices, only if it finds a PIC. All that it tries is whether the mask reads back. */
#define PIC_MASK_PORT 0x21

/* Enough of a serial port for the kernel's early console. */
#define SERIAL_DATA_PORT 0x3f8
#define SERIAL_LINE_CONTROL_PORT 0x3fb
#define SERIAL_STATUS_PORT 0x3fd
#define SERIAL_DIVISOR_SELECTED 0x80
#define SERIAL_IDLE 0x60

const struct guest_address arch_device_base = {DEVICE_ADDRESS};

struct platform platform;
bool platform_scales_tsc;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

int arch_create_vm(struct error *err)
{
    return kvm_call(MONITOR_FD_KVM, KVM_CREATE_VM, 0, err);
}

void arch_place_memory(struct guest_memory *memory, uint8_t *ram, uint64_t size)
{
    memory->regions[memory->count++] = (struct guest_region){{0}, MIN(size, HOLE_ADDRESS), ram};
    if (size > HOLE_ADDRESS)
        memory->regions[memory->count++] =
            (struct guest_region){{4 * GIB}, size - HOLE_ADDRESS, ram + HOLE_ADDRESS};
}

int arch_prepare_vm(struct machine *machine, struct error *err)
{
    const struct kvm_enable_cap split = {.cap = KVM_CAP_SPLIT_IRQCHIP, .args = {IOAPIC_LINES}};
    const struct kvm_enable_cap no_counters = {.cap = KVM_CAP_PMU_CAPABILITY,
                                               .args = {KVM_PMU_CAP_DISABLE}};

    /* On AMD a guest has performance counters whatever CPUID says. Before Linux 5.18, and where
     * the host has none to give, this fails. */
    ioctl(machine->vm, KVM_ENABLE_CAP, &no_counters);
    platform_scales_tsc = machine->config->has_snapshot &&
                          ioctl(MONITOR_FD_KVM, KVM_CHECK_EXTENSION, KVM_CAP_TSC_CONTROL) > 0;
    ioapic_reset(&platform.ioapic);
    if (kvm_call(machine->vm, KVM_SET_TSS_ADDR, TSS_ADDRESS, err) < 0)
        return -1;
    return kvm_call(machine->vm, KVM_ENABLE_CAP, &split, err);
}

/* Without this, a guest can use the paravirtual features that CPUID hides. */
int arch_prepare_vcpu(const struct vcpu *vcpu, struct error *err)
{
    const struct kvm_enable_cap enforce = {.cap = KVM_CAP_ENFORCE_PV_FEATURE_CPUID, .args = {1}};

    return kvm_call(vcpu->fd, KVM_ENABLE_CAP, &enforce, err);
}

static void send_interrupts(const struct machine *machine)
{
    struct ioapic_message message;

    while (ioapic_next_message(&platform.ioapic, &message)) {
        const struct kvm_msi msi = {.address_lo = message.address, .data = message.data};

        /* It fails only for a route to nowhere, which is the guest's own loss. */
        ioctl(machine->vm, KVM_SIGNAL_MSI, &msi);
    }
}

void arch_interrupt(struct machine *machine, enum device_index device)
{
    pthread_mutex_lock(&lock);
    ioapic_raise(&platform.ioapic, FIRST_DEVICE_LINE + device);
    send_interrupts(machine);
    pthread_mutex_unlock(&lock);
}

static uint8_t read_port(uint16_t port)
{
    switch (port) {
    case PIC_MASK_PORT:
        return platform.pic_mask;
    case SERIAL_LINE_CONTROL_PORT:
        return platform.serial_line_control;
    case SERIAL_STATUS_PORT:
        return SERIAL_IDLE;
    default:
        return 0xff; /* as from a bus with nothing on it */
    }
}

static void write_port(uint16_t port, uint8_t value)
{
    if (port == PIC_MASK_PORT)
        platform.pic_mask = value;
    else if (port == SERIAL_LINE_CONTROL_PORT)
        platform.serial_line_control = value;
    else if (port == SERIAL_DATA_PORT && !(platform.serial_line_control & SERIAL_DIVISOR_SELECTED))
        report_console(&value, 1);
}

/* KVM keeps the bytes, a string instruction's too, within one page of the vCPU's mapping. */
static void access_port(struct kvm_run *run)
{
    uint8_t *data = (uint8_t *)run + run->io.data_offset;

    for (uint32_t i = 0; i < run->io.count; i++, data += run->io.size) {
        if (run->io.direction == KVM_EXIT_IO_OUT)
            write_port(run->io.port, *data);
        else
            memset(data, read_port(run->io.port), run->io.size);
    }
}

/* Returns false for any other address, and for an access that is not 32 bits wide. */
static bool access_ioapic(const struct machine *machine, struct kvm_run *run)
{
    uint64_t offset = run->mmio.phys_addr - IOAPIC_ADDRESS;
    uint32_t value;

    if (offset >= IOAPIC_WINDOW || run->mmio.len != sizeof(value))
        return false;
    if (run->mmio.is_write) {
        memcpy(&value, run->mmio.data, sizeof(value));
        ioapic_write(&platform.ioapic, offset, value);
        send_interrupts(machine);
    } else {
        value = ioapic_read(&platform.ioapic, offset);
        memcpy(run->mmio.data, &value, sizeof(value));
    }
    return true;
}

bool arch_handle_exit(struct machine *machine, struct kvm_run *run)
{
    bool handled = run->exit_reason == KVM_EXIT_IO;

    pthread_mutex_lock(&lock);
    if (handled)
        access_port(run);
    else if (run->exit_reason == KVM_EXIT_MMIO)
        handled = access_ioapic(machine, run);
    pthread_mutex_unlock(&lock);
    return handled;
}
