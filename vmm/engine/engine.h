/*
 * Engines: the ways to run a VM. Nothing above this interface knows which one runs.
 *
 * Every engine gives the guest the same machine: the kernel and initramfs that ship with mayfly,
 * the image at /dev/vda (read-only: see root_disk.h), an empty ext4 scratch disk at /dev/vdb, a
 * place for volumes at /dev/vdc, and vsock. The monitor serves them all, and stops the VM at the
 * first host read or write that fails. The guest says that it is ready by dialling any port of the
 * host, which is refused. A VM that will become a template has "mayfly.template=1" on its kernel
 * command line, and is frozen soon after that dial.
 */
#pragma once

#include <stdbool.h>

#include "vmm/base/layer_files.h"
#include "vmm/engine/confinement.h"

#define VM_MEMORY_MIN (64 * MIB)
#define VM_MEMORY_MAX (256 * GIB)
#define VM_DISK_MIN (8 * MIB)
#define VM_DISK_MAX (1024 * GIB)
#define VM_CPUS_MAX 32

/* Sizes are in bytes, and are rounded up to whole MiB. */
struct vm_size {
    uint64_t memory;
    uint64_t disk;
    unsigned cpus;
};

struct link;
struct vm;

/* A warm-up runs once, in a VM of its own. That VM is then saved as the template. Both
 * functions run in a confined child process, which has none of the caller's descriptors. */
struct vm_warm_up {
    const char *key; /* any text that identifies this warm-up */
    int (*run)(struct vm *vm, const struct vm_warm_up *warm_up, struct error *err);
    /* Or NULL. Runs code in the Python interpreter that the warm-up left running, while the
     * template's prefetch profile is recorded. */
    int (*exercise)(struct link *control, struct error *err);
};

/* A snapshot to start from: see snapshot.h. The descriptors are borrowed. */
struct vm_snapshot {
    int file;
    int base;       /* the template that its memory rests on, or -1 */
    bool disk_only; /* boot afresh on its disk, as one that has no memory always does */
};

struct vm_spec {
    struct vm_size vm_size;
    int root;                         /* the image; borrowed; opened for this VM alone */
    const struct layer_files *layers; /* those that `root` lists; borrowed */
    const char *root_digest;          /* "sha256:...", which names its templates */
    bool cold;                        /* boot afresh, even where a template could be used */
    bool allow_weak_jail;             /* run QEMU even with neither namespaces nor Landlock */
    bool may_idle;                    /* a hint: a slower start that makes waiting cheaper */
    bool expects_python; /* a hint: a slower start that makes Python's first run quicker */

    /* A cold boot ignores a warm-up. */
    const struct vm_warm_up *warm_up;   /* or NULL */
    bool can_save;                      /* allows vm_save_begin() */
    const struct vm_snapshot *snapshot; /* or NULL; it must be of this image and VM size */
    unsigned awaited_volumes;           /* how many its guest has mounted */
};

/* Measured on the host, for all the processes that make up the VM. */
struct vm_usage {
    int64_t cpu_time; /* nanoseconds since the VM was started */
    uint64_t max_memory;
    uint64_t memory; /* now, without the pages that it shares with a template or the host's cache */
    uint64_t disk;   /* what its scratch disk takes now */
};

struct engine;

struct engine_choice {
    const struct engine *engine;
    bool fell_back;      /* "auto" fell back to emulation */
    struct error reason; /* if so, why KVM cannot be used */
};

/* `name` is an engine's, or "auto". A named engine never falls back. */
MUST_CHECK int engine_choose(const char *name, struct engine_choice *choice, struct error *err);
/* Applies --connect, which selects the libvirt for this whole process. *name is the value of
 * --engine, and becomes "libvirt" if it is NULL. */
MUST_CHECK int engine_connect(const char *uri, const char **name, struct error *err);
/* The text that engine_connect() accepted in this process, or NULL. */
const char *engine_connected_uri(void);
const char *engine_name(const struct engine *engine);
const char *engine_summary(const struct engine *engine);
/* An emulator is not a security boundary. Under such an engine, the emulator's confinement is the
 * only boundary. */
bool engine_is_emulated(const struct engine *engine);
/* The site, not mayfly, configures libvirt's confinement, so "auto" never picks this engine. */
bool engine_is_libvirt(const struct engine *engine);
/* Whether it can save and load memory. Every engine can save and load the disk. */
bool engine_can_save(const struct engine *engine);

/* Ends with NULL. "auto" takes the first that works. */
extern const struct engine *const engines[];
/* Whether the engine can work here; if not, `err` says why, and what to do. `afresh` tries the host
 * again instead of trusting a cached result. */
MUST_CHECK int engine_check(const struct engine *engine, bool afresh, struct error *err);

/* Fails with ERROR_BAD_USAGE if the VM size is outside the limits above. */
MUST_CHECK int vm_size_check(const struct vm_size *vm_size, struct error *err);

/*
 * Starts a VM: a clone of a template where the engine can (making the template first, if this is
 * the first use of the image and VM size), and otherwise a cold boot, which may still be under way.
 * A snapshot is checked first. If its processor does not fit, vm_explain_stop() says so.
 * The VM dies with the calling thread. No other vm_ function opens a file or starts a process.
 */
MUST_CHECK struct vm *vm_start(const struct engine *engine, const struct vm_spec *spec,
                               struct error *err);
/* Starts killing the VM without waiting, so that the caller can do other things meanwhile.
 * vm_destroy() must follow. */
void vm_kill(struct vm *vm);
/* Kills the VM and waits until it has gone. */
void vm_destroy(struct vm **vm);
#define SCOPED_VM SCOPED(vm_destroy)

/* "snapshot" or "cold". */
const char *vm_start_kind(const struct vm *vm);
const struct confinement *vm_confinement(const struct vm *vm);
/* The clock_now() time by which a healthy guest will have answered its first connection. */
int64_t vm_boot_deadline(const struct vm *vm);

/*
 * Returns a non-blocking stream socket joined to a vsock port of the guest; half-close works both
 * ways. It can be written at once: bytes wait until the guest is ready. It reads as ended if the
 * guest refuses, or when the VM stops.
 */
MUST_CHECK int vm_connect(struct vm *vm, uint32_t port, struct error *err);
/* The same for the caller's own non-blocking stream socket, which is borrowed. */
MUST_CHECK int vm_connect_socket(struct vm *vm, uint32_t port, int socket, struct error *err);

/*
 * Call this when a connection has ended unexpectedly or a deadline has passed. If the VM has
 * stopped (this waits a moment for that), sets `err` to the reason and returns true. The guest
 * controls its console output, so that is quoted only if `booting`, that is, before any command has
 * run.
 */
bool vm_explain_stop(struct vm *vm, bool booting, struct error *err);

/*
 * Starts a save, and does not wait. `stream` is one end of a blocking SOCK_STREAM socket pair, and
 * is borrowed: the caller closes its copy, and gives the other end to snapshot_receive().
 *
 * The guest is frozen until every copy of the other end is closed, or snapshot_receive() fails. So
 * a VM that is killed before that has done nothing since it was saved. Otherwise it runs on,
 * whether or not the save worked. Its connections stay open and lose nothing, and those made
 * meanwhile wait. Only a VM that is resumed from the snapshot sees its connections reset.
 *
 * Unless engine_can_save(), it must be `disk_only`, and only the guest's devices are frozen.
 */
MUST_CHECK int vm_save_begin(struct vm *vm, int stream, bool disk_only, struct error *err);
/* The template that a save of the memory rests on, or -1. The VM keeps the descriptor. */
int vm_base(const struct vm *vm);

/* Whether the VM can only be paused in place, by vm_freeze(), since its memory cannot be saved. */
bool vm_pauses_in_place(const struct vm *vm);
/* Stops such a VM's CPUs, or lets them run again; its clock may then be wrong. Do not call it
 * during a save. For any other VM it does nothing, since an open save holds that one still. */
MUST_CHECK int vm_freeze(struct vm *vm, bool frozen, struct error *err);
/* A descriptor that is readable once that one of the VM's processes has ended, or -1. It is for a
 * frozen VM, which has no connection to lose. The VM keeps it. */
#define VM_PROCESSES_MAX 2
int vm_process(const struct vm *vm, size_t index);

/* Makes the borrowed `file` the guest's next volume (see virtio/volumes.h). `size` is whole MiB,
 * and at most VM_DISK_MAX. This starts a process, so call it before jail_confine_self(). */
MUST_CHECK int vm_attach_volume(struct vm *vm, int file, uint64_t size, bool read_only,
                                struct error *err);

struct vm_usage vm_usage(struct vm *vm);
/* Has the kernel send this process `signal` each time that one of the VM's processes has used
 * another `step` of CPU time. */
MUST_CHECK int vm_signal_on_cpu_use(struct vm *vm, int signal, int64_t step, struct error *err);
