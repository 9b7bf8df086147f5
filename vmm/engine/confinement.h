/* What confines a VM's processes: mayfly's jail and, under libvirt, what the site has set up. */
#pragma once

#include <sys/types.h>

#include "vmm/base/json.h"
#include "vmm/engine/libvirt/uri.h"

enum confinement_layer {
    CONFINED_BY_APPARMOR = 1 << 0,   /* a profile that libvirt made for it, enforced */
    CONFINED_BY_SELINUX = 1 << 1,    /* an sVirt type, enforced */
    CONFINED_BY_NAMESPACES = 1 << 2, /* those of mayfly's jail */
    CONFINED_BY_USER = 1 << 3,       /* a separate user: not root, ours or a session's */
    CONFINED_BY_SECCOMP = 1 << 4,    /* QEMU's own filter, which forbids only a few calls */
};
/* Any of these keeps QEMU from the files and processes of other users and other VMs. */
#define CONFINED_APART (CONFINED_BY_APPARMOR | CONFINED_BY_SELINUX | CONFINED_BY_NAMESPACES)

struct confinement {
    unsigned jail; /* the bits of enum jail_layer that every process of the VM has */

    /* The rest is measured on a QEMU that libvirt started, and is zero under other engines. */
    const char *driver; /* "system", "session" or "embedded" */
    char domain[32];
    bool accelerated;
    unsigned layers;
};

/* Sets `driver`, and the `layers` that /proc shows for the QEMU process. A layer that cannot be
 * observed does not count. */
void confinement_measure(struct confinement *confinement, enum libvirt_driver driver, pid_t qemu);
/* False if QEMU emulates (no KVM) and has all the access that its user has. */
bool confinement_is_boundary(const struct confinement *confinement);
/* The layer, if any, that a label from /proc/PID/attr stands for. */
unsigned confinement_of_label(const char *label, bool selinux_enforces);

/* Fails, with the code ERROR_WEAK_JAIL, if the VM lacks one of the layers in `jail` (bits of enum
 * jail_layer). */
MUST_CHECK int confinement_require(const struct confinement *confinement, unsigned jail,
                                   struct error *err);

/* Adds "jail" and, for a libvirt domain, "accelerator", "confinement", "driver" and "domain". */
void confinement_report(const struct confinement *confinement, json_object *object);

/* Describes a libvirt domain's confinement in a sentence. */
struct confinement_text {
    char text[384];
};
struct confinement_text confinement_describe(const struct confinement *confinement);
