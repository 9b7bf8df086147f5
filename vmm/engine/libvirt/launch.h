/* Starts mayfly-libvirt, and sends it its request. */
#pragma once

#include "vmm/base/child.h"
#include "vmm/engine/engine.h"
#include "vmm/engine/libvirt/request.h"

#define LIBVIRT_HELPER "mayfly-libvirt"

struct libvirt_helper {
    struct child process;
    int control;
    int log;                      /* its early output, such as a loader error */
    char folder[FOLDER_PATH_MAX]; /* on the host; empty for the embedded driver */
};
#define LIBVIRT_HELPER_NONE                                                                        \
    ((struct libvirt_helper){.process = CHILD_NONE, .control = -1, .log = -1})

/*
 * With a daemon, the helper may outlive the supervisor for as long as its cleanup takes. With the
 * embedded driver, the helper is jailed with its QEMU, and both die with the calling thread.
 */
MUST_CHECK int libvirt_launch(struct libvirt_helper *helper, const struct libvirt_uri *uri,
                              const struct vm_spec *spec, bool accelerated, struct error *err);

/* Starts a second helper, for when the first is killed: a confined supervisor could not start one
 * then. It waits until its control socket has closed and `helper` has ended. Then it removes the
 * domain and the folder, if they are still there. */
MUST_CHECK int libvirt_launch_cleaner(struct libvirt_helper *cleaner, const struct libvirt_uri *uri,
                                      const struct libvirt_helper *helper, struct error *err);
void libvirt_helper_destroy(struct libvirt_helper *helper);

/* Caches the file of a REPORT_CAPABILITIES for later helpers. A failure only makes them slower. */
void libvirt_keep_capabilities(const struct libvirt_uri *uri, int file);
