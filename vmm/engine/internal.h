/* What the engines share, and nothing outside this folder sees. */
#pragma once

#include "vmm/base/child.h"
#include "vmm/engine/engine.h"
#include "vmm/engine/libvirt/launch.h"
#include "vmm/engine/monitor.h"

/* What vm_usage() reads for one process. It is opened when the VM starts. */
struct usage_source {
    const struct child *process;
    clockid_t clock;
    bool has_clock;
    int status; /* /proc/PID/status, or -1 */
};

struct vm {
    const struct engine *engine;
    struct monitor monitor;
    struct child emulator; /* none under the kvm engine; under libvirt, not this process's child */
    struct libvirt_helper libvirt;
    struct libvirt_helper libvirt_cleaner; /* only with a daemon */
    struct confinement confinement;
    struct usage_source usage[2]; /* of the monitor and the emulator */
    struct vm_size vm_size;
    bool can_save;
    bool is_resumed; /* from a snapshot's memory */
    int base;        /* see vm_base() */
    const char *start_kind;
    int64_t boot_deadline;
};

struct engine {
    const char *name;
    const char *summary;
    bool can_save;
    bool (*is_emulated)(void); /* NULL if it never is */
    int (*check)(bool afresh, struct error *err);
    /* The VM size is already checked and rounded. On failure the caller destroys whatever was
     * started. */
    int (*start)(const struct vm_spec *spec, struct vm *vm, struct error *err);
    void (*stop)(struct vm *vm); /* or NULL: cleanup beyond killing the VM's child processes */
    int (*freeze)(struct vm *vm, bool frozen, struct error *err); /* NULL if it can save */
};

extern const struct engine engine_kvm;
extern const struct engine engine_qemu;
extern const struct engine engine_libvirt;

/* vm_save_begin() on a new stream, whose other end it returns. */
MUST_CHECK int vm_save_stream(struct vm *vm, bool disk_only, struct error *err);
/* Reads the save of a VM that has no base into the empty `file`, laid out as a template. */
MUST_CHECK int template_receive(int stream, int file, const struct vm_size *vm_size,
                                struct error *err);

/* How long a cold boot may take on a slow and busy host, emulated. */
int64_t vm_boot_time_limit(const struct vm_size *vm_size);
