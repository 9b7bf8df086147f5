/*
 * What passes between the supervisor and mayfly-libvirt, on the SOCK_SEQPACKET socket that is the
 * helper's standard input. The supervisor sends one request, and the helper sends reports until the
 * domain has started or failed. A daemon's helper is then sent a byte with QEMU's pidfd. The domain
 * then lasts until either closes the socket. Meanwhile the supervisor may send orders of one byte,
 * each of which is answered by a report.
 */
#pragma once

#include <sys/types.h>

#include "vmm/engine/libvirt/folder.h"
#include "vmm/engine/libvirt/uri.h"

/* The descriptors that come with a request. The last two are only for the embedded driver. */
enum request_fd {
    REQUEST_FD_KERNEL,
    REQUEST_FD_INITRAMFS,
    REQUEST_FD_CAPABILITIES, /* what libvirt learned of QEMU last time; may be empty */
    REQUEST_FD_SETTINGS,     /* more lines for qemu.conf; may be empty */
    REQUEST_FD_COUNT,
};

struct libvirt_request {
    struct libvirt_uri uri;
    char folder[FOLDER_PATH_MAX];
    bool is_cleaner;    /* see libvirt_launch_cleaner(); comes with only the helper's pidfd */
    uid_t socket_owner; /* or -1, to leave that to libvirt */
    pid_t supervisor;
    uint64_t memory;
    unsigned cpus;
    bool accelerated;
    char command_line[512];

    /* For the embedded driver. */
    char qemu_folder[LIBVIRT_PATH_MAX];
    char capabilities_name[80];
};

enum order {
    ORDER_SUSPEND = 1,
    ORDER_RESUME,
};

enum report_type {
    REPORT_CAPABILITIES, /* with a file, if the embedded driver had to examine QEMU again */
    REPORT_LISTENING, /* with the socket that QEMU will dial: for its console, then each device */
    REPORT_STARTED,   /* the text is the domain's name, and the folder is empty again */
    REPORT_DONE,      /* an order was carried out */
    REPORT_FAILED,    /* the text is a message */
};

struct libvirt_report {
    uint32_t type;
    char text[ERROR_MESSAGE_MAX];
};
