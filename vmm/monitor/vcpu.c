#include "vmm/monitor/vcpu.h"

#include <errno.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "vmm/monitor/arch.h"
#include "vmm/monitor/bus.h"
#include "vmm/monitor/report.h"

#define STACK_SIZE (128 * KIB)
#define PAUSE_SIGNAL SIGUSR1

static int handle_exit(struct vcpu *vcpu, struct error *err)
{
    struct kvm_run *run = vcpu->run;
    int handled = 0;

    switch (run->exit_reason) {
    case KVM_EXIT_SHUTDOWN: /* a reboot is an exit */
    case KVM_EXIT_SYSTEM_EVENT:
        report_stopped();
    case KVM_EXIT_INTERNAL_ERROR:
        return guest_fault(err, "KVM could not run one of its instructions");
    case KVM_EXIT_FAIL_ENTRY:
        return fail(err, ERROR_HOST_ERROR, "KVM could not enter the guest (hardware reason %#llx)",
                    run->fail_entry.hardware_entry_failure_reason);
    case KVM_EXIT_MMIO:
        handled = bus_access(vcpu->machine, run, err);
        break;
    default:
        break;
    }
    if (handled == 0 && !arch_handle_exit(vcpu->machine, run))
        return guest_fault(err, "it used hardware that it does not have (exit %u)",
                           run->exit_reason);
    return MIN(handled, 0);
}

/* Returns 0 when paused. */
static int run_guest(struct vcpu *vcpu, struct error *err)
{
    for (;;) {
        if (ioctl(vcpu->fd, KVM_RUN, 0) == 0) {
            if (handle_exit(vcpu, err) < 0)
                return -1;
        } else if (errno == EINTR && atomic_load(&vcpu->machine->pausing)) {
            return 0;
        } else if (errno == EFAULT) {
            return fail(err, ERROR_HOST_ERROR,
                        "KVM could not complete an access to memory: either the guest's kernel "
                        "made one that the processor does not support, or the host lost a page");
        } else if (errno != EINTR && (errno != EAGAIN || vcpu->index == 0)) {
            /* EAGAIN is how a secondary vCPU wakes from reset. */
            return fail_errno(err, "cannot run a vCPU");
        }
    }
}

static void *vcpu_thread(void *argument)
{
    struct vcpu *vcpu = argument;
    pthread_barrier_t *gate = &vcpu->machine->gate;
    struct error err;

    vcpu->thread = gettid();
    pthread_barrier_wait(gate); /* started: the process can be jailed */
    pthread_barrier_wait(gate); /* jailed */
    while (run_guest(vcpu, &err) == 0) {
        pthread_barrier_wait(gate); /* paused */
        pthread_barrier_wait(gate); /* resumed */
    }
    report_error(&err);
}

static void interrupt_run(int signal)
{
    (void)signal;
}

int vcpus_spawn(struct machine *machine, struct error *err)
{
    const struct sigaction action = {.sa_handler = interrupt_run};
    pthread_attr_t attributes;

    if (machine->config->can_save)
        sigaction(PAUSE_SIGNAL, &action, NULL);
    pthread_barrier_init(&machine->gate, NULL, machine->config->cpus + 1);
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_SIZE);
    for (unsigned i = 0; i < machine->config->cpus; i++) {
        pthread_t thread;

        errno = pthread_create(&thread, &attributes, vcpu_thread, &machine->vcpus[i]);
        if (errno != 0)
            return fail_errno(err, "cannot start a vCPU thread");
    }
    pthread_barrier_wait(&machine->gate);
    return 0;
}

void vcpus_release(struct machine *machine)
{
    pthread_barrier_wait(&machine->gate);
}

void vcpus_pause(struct machine *machine)
{
    atomic_store(&machine->pausing, true);
    for (unsigned i = 0; i < machine->config->cpus; i++) {
        /* The flag catches a thread outside KVM_RUN, and the signal one inside it. */
        __atomic_store_n(&machine->vcpus[i].run->immediate_exit, 1, __ATOMIC_SEQ_CST);
        tgkill(machine->process, machine->vcpus[i].thread, PAUSE_SIGNAL);
    }
    pthread_barrier_wait(&machine->gate);
}

void vcpus_resume(struct machine *machine)
{
    atomic_store(&machine->pausing, false);
    for (unsigned i = 0; i < machine->config->cpus; i++)
        machine->vcpus[i].run->immediate_exit = 0;
    vcpus_release(machine);
}
