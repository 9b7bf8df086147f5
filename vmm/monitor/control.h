/*
 * What passes between the supervisor and a monitor, on a SOCK_SEQPACKET socket.
 *
 * The supervisor sends one monitor_config. With `wants_page_map`, the monitor then sends a byte,
 * and is answered by a byte with its /proc/PID/pagemap, if that can be opened.
 *
 * Then the supervisor sends any number of monitor_request. The monitor reports MONITOR_JAILED
 * before it lets a guest near it, and sends one more report as it exits; it also exits when the
 * socket closes. A guest may have taken the monitor over, so the supervisor treats what follows
 * MONITOR_JAILED as hostile.
 */
#pragma once

#include <stdint.h>

#include "vmm/base/macros.h"

#define MONITOR_CPUS_MAX 32
#define MONITOR_MEMORY_MAX (256 * GIB)
#define MONITOR_TEXT_MAX 8192

enum monitor_mode {
    MONITOR_BOOT,       /* boots a kernel */
    MONITOR_TEMPLATE,   /* boots a kernel, and saves it to the template when it is ready */
    MONITOR_CLONE,      /* resumes a private copy of the template, or a snapshot */
    MONITOR_VHOST_USER, /* runs no vCPU: serves the devices to QEMU */
};

/* In the order of their addresses, which makes the root /dev/vda, the scratch disk /dev/vdb and the
 * volumes /dev/vdc. */
enum device_index {
    DEVICE_ROOT,
    DEVICE_SCRATCH,
    DEVICE_VSOCK,
    DEVICE_VOLUMES,
    DEVICE_COUNT
};

/* The descriptors that a monitor starts with. Those that its mode has no use for are /dev/null. */
enum monitor_fd {
    MONITOR_FD_CONTROL = 3,
    MONITOR_FD_KVM,
    MONITOR_FD_ROOT,
    MONITOR_FD_SCRATCH,  /* takes the guest's writes */
    MONITOR_FD_TEMPLATE, /* the formatted scratch disk, then memory, then the machine's state */
    MONITOR_FD_SNAPSHOT,
    MONITOR_FD_KERNEL,
    MONITOR_FD_INITRAMFS,
    MONITOR_FD_CONSOLE,    /* a socket on which QEMU writes the kernel's messages, and its own */
    MONITOR_FD_VHOST_USER, /* a socket for each device, by enum device_index */
    MONITOR_FD_COUNT = MONITOR_FD_VHOST_USER + DEVICE_COUNT, /* an image's layers follow */
};

/* A part of a snapshot's file. */
struct saved_range {
    uint64_t offset;
    uint64_t size;
};

/* Pages that a snapshot has: where they are in the disk or memory, and where in the file. */
struct saved_extent {
    uint64_t start;
    uint64_t size;
    uint64_t position;
};
/* In the root disk's index, a position has its file's descriptor from this bit up. */
#define EXTENT_FILE_SHIFT 48

struct monitor_config {
    uint32_t mode;
    uint32_t cpus;
    uint64_t memory; /* whole MiB */
    uint64_t disk;
    uint32_t can_save;             /* it takes MONITOR_SAVE, or makes a template */
    uint32_t hostile_template;     /* the monitor that wrote it had run untrusted code */
    uint32_t profile;              /* a clone that only records which pages it touches */
    uint32_t working_set;          /* a clone prefetches this one */
    uint32_t awaited_volumes;      /* as for virtio_volumes_init() */
    uint32_t wants_page_map;       /* see page_map.h */
    uint32_t has_snapshot;         /* in any mode, the scratch disk starts as the snapshot's */
    uint32_t lacks_template;       /* a clone of a snapshot that has all of its memory */
    struct saved_range disk_index; /* these three are arrays of saved_extent */
    struct saved_range memory_index;
    struct saved_range root_index; /* in MONITOR_FD_ROOT, if the root disk joins layers */
    uint64_t root_size;
    struct saved_range state;
    char command_line[512];
};

/* A clone maps each piece of this size of the template's memory that has any data. */
#define TEMPLATE_GRAIN (2 * MIB)
/* The most that the machine's state takes in a template or snapshot. */
#define SNAPSHOT_STATE_MAX (512 * KIB)

/* The pages that a profiling clone had touched after each of its commands. */
enum {
    WORKING_SET_TRUE,
    WORKING_SET_PYTHON,
    WORKING_SET_COUNT
};
/* They end the template, at this offset from the machine's state. */
#define WORKING_SET_OFFSET(index) (SNAPSHOT_STATE_MAX + (index) * sizeof(struct working_set))
#define WORKING_PAGE (4 * KIB)
#define WORKING_PAGE_WRITTEN (1U << 31)
struct working_set {
    uint32_t count;
    uint32_t pages[8191]; /* their numbers within the guest's memory, ascending, with that flag */
};

enum monitor_request_type {
    MONITOR_CONNECT,   /* joins a non-blocking stream socket to `port` */
    MONITOR_SAVE,      /* writes save_records to a blocking stream socket; there is no report */
    MONITOR_SAVE_DISK, /* the same, for the scratch disk alone */
    MONITOR_VOLUME,    /* attaches a file as the next volume; `port` is its size in MiB, with: */
};
#define MONITOR_VOLUME_READ_ONLY (1U << 31)

/* Carries one descriptor. */
struct monitor_request {
    uint32_t type;
    uint32_t port;
};

/*
 * A save is a series of records, each followed by `size` bytes that belong at `offset` in a file
 * laid out as a template. Offsets ascend. A record is whole pages of the disk, or of the memory, or
 * all of the machine's state. The disk's pages of zeros are left out, and so are the pages of
 * memory that equal the template's. A record of size 0 ends the save. The guest stays frozen, or
 * under QEMU its devices do, until the reader has closed the socket.
 */
#define SAVE_PAGE (4 * KIB)
#define SAVE_RECORD_MAX SNAPSHOT_STATE_MAX
struct save_record {
    uint64_t offset;
    uint32_t size;
    uint32_t cause; /* in the end record of a save that failed, an errno; otherwise 0 */
};

enum monitor_outcome {
    MONITOR_JAILED,
    MONITOR_SAVED,         /* it has made its template */
    MONITOR_GUEST_STOPPED, /* the text is the end of the console */
    MONITOR_GUEST_FAULT,   /* the text is a message */
    MONITOR_HOST_ERROR,    /* the text is a message */
    MONITOR_DISK_FAILED,   /* the host could not read or write a disk */
    MONITOR_BAD_SNAPSHOT,  /* the text is a message */
    MONITOR_INCOMPATIBLE,  /* the snapshot is of another processor; the text says how */
    MONITOR_DIED,          /* never sent: the supervisor's word for a monitor that sent none */
};

/* Sent only as far as the text goes, with no NUL. */
struct monitor_report {
    uint16_t outcome;
    uint16_t cause; /* an errno, for MONITOR_DISK_FAILED */
    char text[MONITOR_TEXT_MAX];
};
