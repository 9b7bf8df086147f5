/* Starting mayfly-libvirt, and giving it its order. */
#pragma once

#include "vmm/base/child.h"
#include "vmm/engine/engine.h"
#include "vmm/engine/libvirt/request.h"

#define LIBVIRT_HELPER "mayfly-libvirt"

struct libvirt_helper {
    struct child process;
    int control;
    int log;                      /* what it wrote before it could report, as when it cannot load */
    char folder[FOLDER_PATH_MAX]; /* on the host; empty for the embedded driver */
};
#define LIBVIRT_HELPER_NONE                                                                        \
    ((struct libvirt_helper){.process = CHILD_NONE, .control = -1, .log = -1})

/*
 * A daemon's helper is free to outlive the supervisor, for as long as it takes to clear up. The
 * embedded driver's is jailed with its QEMU, and both die with the calling thread.
 */
MUST_CHECK int libvirt_launch(struct libvirt_helper *helper, const struct libvirt_uri *uri,
                              const struct vm_spec *spec, bool accelerated, struct error *err);

/* Starts a helper that removes the domain and the folder of one that was killed. */
MUST_CHECK int libvirt_launch_heir(struct libvirt_helper *heir, const struct libvirt_uri *uri,
                                   const char folder[FOLDER_PATH_MAX], struct error *err);
void libvirt_helper_destroy(struct libvirt_helper *helper);

/* Keeps the file of a REPORT_CAPABILITIES for later helpers. A failure only makes them slower. */
void libvirt_keep_capabilities(const struct libvirt_uri *uri, int file);
