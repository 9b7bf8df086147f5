/*
 * The loader of a snapshot that hostile code wrote, and the restored devices' first run. ioctl() is
 * replaced by one that reads as much as KVM would.
 */
#include <sys/ioctl.h>
#include <unistd.h>

#include "tests/fuzz/echo.h"
#include "tests/fuzz/fuzz.h"
#include "vmm/base/fd.h"
#include "vmm/monitor/snapshot.h"
#include "vmm/monitor/x86_64/msr.h"
#include "vmm/monitor/x86_64/platform.h"

#define RAM_SIZE 256
#define REFUSED_VALUE 1

/* The guest's memory comes first in the file, and so in the input. */
static const struct monitor_config config = {MONITOR_CLONE,        .cpus = 1,
                                             .memory = RAM_SIZE,   .hostile_template = true,
                                             .has_snapshot = true, .state = {RAM_SIZE}};
static _Alignas(16) uint8_t ram[RAM_SIZE];
static struct echo echoes[DEVICE_COUNT];
static struct machine machine = {.config = &config,
                                 .memory = {.regions = {{{0}, RAM_SIZE, ram}}, .count = 1}};

void fuzz_set_up(void)
{
    SCOPED_FD int file = memory_file();

    machine.vcpus[0].machine = &machine;
    require(file == MONITOR_FD_SNAPSHOT ? fd_take(&file) : dup2(file, MONITOR_FD_SNAPSHOT) >= 0);
}

/* State that KVM takes from the host, though it would refuse it from a guest. */
static void check_privileged_state(unsigned long request, const void *argument)
{
    const uint64_t sce = 1 << 0, lme = 1 << 8, lma = 1 << 10, nxe = 1 << 11;
    const struct kvm_vcpu_events *events = argument;
    const struct kvm_sregs *sregs = argument;

    if (request == KVM_SET_SREGS) {
        require((sregs->efer & ~(sce | lme | lma | nxe)) == 0);
        require((sregs->apic_base & ~UINT64_C(0xc00)) == 0xfee00100);
    }
    if (request == KVM_SET_VCPU_EVENTS)
        require(!(events->flags & KVM_VCPUEVENT_VALID_SMM) && !events->smi.smm &&
                !events->smi.pending);
    if (request == KVM_SET_XCRS)
        require(((const struct kvm_xcrs *)argument)->nr_xcrs > 0);
}

int __wrap_ioctl(int fd, unsigned long request, const void *argument);
int __wrap_ioctl(int fd, unsigned long request, const void *argument)
{
    static uint8_t copy[16 * KIB];

    (void)fd;
    if (_IOC_SIZE(request))
        memcpy(copy, argument, _IOC_SIZE(request));
    require(request != KVM_SET_CPUID2);
    check_privileged_state(request, argument);
    if (request == KVM_GET_MSRS)
        return 1;
    if (request != KVM_SET_MSRS)
        return 0;
    const struct msr_list *list = argument;
    int taken = 0;
    require(list->count <= MSRS_MAX);
    for (; (uint32_t)taken < list->count && list->entries[taken].data != REFUSED_VALUE; taken++)
        require(list->entries[taken].index != 0);
    return taken;
}

static void attach_devices(void)
{
    for (unsigned i = 0; i < DEVICE_COUNT; i++) {
        echo_init(&echoes[i]);
        machine.devices[i].mmio =
            (struct virtio_mmio){.device = &echoes[i].device, .memory = &machine.memory};
    }
}

/* Whatever was restored must be safe to use. */
static int use_device(struct virtio_mmio *mmio, struct error *err)
{
    uint32_t value;

    for (uint64_t offset = 0; offset < 0x80; offset += 4)
        require(virtio_mmio_read(mmio, offset, &value, sizeof(value), err) == 0);
    return virtio_mmio_run(mmio, err);
}

bool fuzz_one(struct input *input)
{
    struct ioapic_message message;
    struct error err = {0};

    fill_file(MONITOR_FD_SNAPSHOT, input->data, input->size);
    take_copy(input, ram, RAM_SIZE);
    attach_devices();
    if (snapshot_restore(&machine, &err) < 0)
        return refused(&err, ERROR_NONE);
    ioapic_write(&platform.ioapic, 0x10, ioapic_read(&platform.ioapic, 0x10));
    for (unsigned sent = 0; ioapic_next_message(&platform.ioapic, &message); sent++)
        require(sent < IOAPIC_LINES && message.address >> 20 == LAPIC_ADDRESS >> 20);
    for (unsigned i = 0; i < DEVICE_COUNT; i++) {
        require(echo_is_within(&echoes[i], ram, RAM_SIZE));
        if (use_device(&machine.devices[i].mmio, &err) < 0)
            return refused(&err, ERROR_GUEST_FAULT);
    }
    return echoes[0].served > 0;
}

void fuzz_seed(void)
{
    static uint8_t file[64 * KIB];
    struct error err;

    attach_devices();
    machine.devices[0].mmio.state = (struct virtio_mmio_state){
        .status = 15, .queues = {{{ECHO_QUEUE_SIZE, {0}, {ECHO_AVAILABLE}, {ECHO_USED}}, true, 0}}};
    require(snapshot_save(&machine, MONITOR_FD_SNAPSHOT, &err) == 0);
    ssize_t size = pread(MONITOR_FD_SNAPSHOT, file, sizeof(file), ECHO_OFFER_SIZE);
    require(size > 0);
    echo_seed_offer();
    seed_bytes(file, (size_t)size);
    seed_end();
}
