/* A KVM virtual machine. It lasts as long as the process, so nothing here is ever freed. */
#pragma once

#include <linux/kvm.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/types.h>

#include "virtio/mmio.h"
#include "virtio/volumes.h"
#include "virtio/vsock.h"
#include "vmm/monitor/control.h"

struct device {
    pthread_mutex_t lock;
    struct virtio_mmio mmio;
};

struct vcpu {
    struct machine *machine;
    unsigned index;
    int fd;
    pid_t thread;
    struct kvm_run *run;
};

struct machine {
    const struct monitor_config *config;
    pid_t process;
    int vm;
    struct guest_memory memory;

    struct vcpu vcpus[MONITOR_CPUS_MAX];
    pthread_barrier_t gate; /* where the vCPU threads meet the main one */
    atomic_bool pausing;

    struct device devices[DEVICE_COUNT];
    struct virtio_block root;
    struct virtio_block scratch;
    struct virtio_vsock vsock;
    struct virtio_volumes volumes;
};

/* Makes the VM with its memory, devices and vCPUs, in no state to run yet. `machine` is zeros. */
MUST_CHECK int machine_create(struct machine *machine, const struct monitor_config *config,
                              struct error *err);

/* For a machine's state that no monitor would have saved. */
#define fail_template(err) fail(err, ERROR_BAD_SNAPSHOT, "the machine's state is damaged")

/* An ioctl whose failure is a host error that names it. */
#define kvm_call(fd, request, argument, err)                                                       \
    kvm_call_named(fd, request, (uintptr_t)(argument), #request, err)
MUST_CHECK int kvm_call_named(int fd, unsigned long request, uintptr_t argument, const char *name,
                              struct error *err);
