/*
 * arm64's loader of a snapshot that hostile code wrote. ioctl() is replaced by one that touches as
 * much as KVM would. A snapshot chooses values, but never what is set: each may ask only for what
 * a sound one does, in the same order.
 */
#include <errno.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "tests/fuzz/fuzz.h"
#include "vmm/base/fd.h"
#include "vmm/monitor/aarch64/registers.h"
#include "vmm/monitor/arch.h"

#define REFUSED_VALUE 0xfe
#define VECTOR_REGISTER                                                                            \
    (KVM_REG_ARM64 | KVM_REG_SIZE_U128 | KVM_REG_ARM_CORE | KVM_REG_ARM_CORE_REG(fp_regs.vregs[0]))
#define STATE_REGISTERS 4

/* A guest's own, and then those that say what its processor and firmware are. */
static const uint64_t registers[] = {
    CORE_REGISTER(regs.pc),       VECTOR_REGISTER,
    KVM_REG_ARM_TIMER_CNT,        ARM64_SYS_REG(3, 2, 0, 0, 0),
    ARM64_SYS_REG(3, 0, 0, 0, 5), ARM64_SYS_REG(3, 0, 0, 4, 0),
    ARM64_SYS_REG(3, 3, 0, 0, 1), KVM_REG_ARM_PSCI_VERSION,
};

static const struct monitor_config config = {MONITOR_CLONE, .cpus = 2, .hostile_template = true,
                                             .has_snapshot = true};
static struct machine machine = {.config = &config};

static struct settings {
    uint64_t names[256];
    size_t count;
} asked, sound;
static bool restoring;

static int set(uint64_t name, uint64_t address, size_t size)
{
    uint8_t value[16];

    require(asked.count < ARRAY_LEN(asked.names));
    asked.names[asked.count++] = name;
    memcpy(value, (const void *)address, size);
    return value[0] == REFUSED_VALUE ? -1 : 0;
}

static int set_register(const struct kvm_one_reg *one)
{
    for (size_t i = STATE_REGISTERS; i < ARRAY_LEN(registers); i++)
        require(!restoring || one->id != registers[i]);
    return set(one->id, one->addr, one->id == VECTOR_REGISTER ? 16 : 8);
}

int __wrap_ioctl(int fd, unsigned long request, void *argument);
int __wrap_ioctl(int fd, unsigned long request, void *argument)
{
    const struct kvm_device_attr *attribute = argument;
    const struct kvm_mp_state *power = argument;
    struct kvm_reg_list *list = argument;

    (void)fd;
    errno = EINVAL;
    switch (request) {
    case KVM_SET_ONE_REG:
        return set_register(argument);
    case KVM_SET_DEVICE_ATTR:
        return set(attribute->attr ^ (uint64_t)attribute->group << 56, attribute->addr, 8);
    case KVM_SET_MP_STATE:
        require(power->mp_state == KVM_MP_STATE_RUNNABLE ||
                power->mp_state == KVM_MP_STATE_STOPPED);
        return 0;
    case KVM_GET_DEVICE_ATTR:
        /* Seven bits of priority, which makes the GIC's state its largest. */
        memcpy((void *)attribute->addr, &(uint64_t){6 << 8}, 8);
        break;
    case KVM_GET_ONE_REG:
        return 0;
    case KVM_GET_REG_LIST:
        list->n = ARRAY_LEN(registers);
        memcpy(list->reg, registers, sizeof(registers));
        break;
    default:
        break;
    }
    require(!restoring);
    return 0;
}

static int restore(struct error *err)
{
    asked.count = 0;
    restoring = true;
    int status = arch_restore(&machine, 0, err);
    restoring = false;
    return status;
}

void fuzz_set_up(void)
{
    static uint8_t saved[ARCH_STATE_MAX];
    SCOPED_FD int file = memory_file();
    struct error err;

    require(file == MONITOR_FD_SNAPSHOT ? fd_take(&file) : dup2(file, MONITOR_FD_SNAPSHOT) >= 0);
    for (unsigned i = 0; i < config.cpus; i++)
        machine.vcpus[i] = (struct vcpu){.machine = &machine, .index = i};
    require(arch_identify_vcpus(&machine, &err) == 0 && registers_count() == STATE_REGISTERS);
    const ssize_t size = arch_save(&machine, saved, &err);
    require(size > 0);
    fill_file(MONITOR_FD_SNAPSHOT, saved, (size_t)size);
    require(restore(&err) == 0);
    sound = asked;
}

bool fuzz_one(struct input *input)
{
    struct error err = {0};

    fill_file(MONITOR_FD_SNAPSHOT, input->data, input->size);
    int status = restore(&err);
    size_t matched = 0;

    for (size_t i = 0; i < sound.count && matched < asked.count; i++)
        matched += asked.names[matched] == sound.names[i];
    require(matched == asked.count);
    return status < 0 ? refused(&err, ERROR_NONE) : true;
}

void fuzz_seed(void)
{
    static uint8_t file[4 * KIB];
    ssize_t size = pread(MONITOR_FD_SNAPSHOT, file, sizeof(file), 0);

    require(size > 0);
    seed_bytes(file, (size_t)size);
    seed_end();
}
