/*
 * Starts supervisors, and gives them their sandboxes.
 *
 * A supervisor starts with two sockets to its creator. On the lifeline, a control connection, it
 * takes these requests in order. The descriptors of each come first, on the launcher.
 *
 *   boot    {vm, prewarm, may_idle, expects_python, disk_only}; the image's root, any snapshot and
 *           its base, and then any layers. Starts the VM. Only `prewarm` is answered, once the
 *           guest is ready.
 *   open    {spec, image_env, env, egress, requested}; the gateway's environment, then the
 *           sandbox's folder and lock, if it has them. The supervisor makes its control socket,
 * starts its other processes and confines itself. -> {start, confinement, error} With `error`, the
 * VM had started and has gone. FAILED means that there was none. detach  Only for a session. From
 * its answer on, the sandbox lives until its deadline, and the supervisor records its end.
 *
 * Until then the sandbox ends when the lifeline does, and its creator records that. The last frame
 * on the lifeline is the end report. Each later message on the launcher is a new control
 * connection.
 */
#pragma once

#include "vmm/base/child.h"
#include "vmm/image/image.h"
#include "vmm/sandbox/control.h"

#define SUPERVISOR_PROGRAM "mayfly-supervisor"

enum {
    SUPERVISOR_FD_LIFELINE = 3,
    SUPERVISOR_FD_LAUNCHER,
    SUPERVISOR_FD_SPAWNER, /* open only in a server's supervisor: see vmm/supervisor/vetting.h */
};

struct supervisor_handle {
    struct child process;
    struct link lifeline;
    int launcher;
    bool booted; /* it has been sent "boot" */
    bool opened; /* it has answered "open" */
};
#define SUPERVISOR_NONE                                                                            \
    ((struct supervisor_handle){.process = CHILD_NONE, .lifeline.fd = -1, .launcher = -1})

/* Runs mayfly-supervisor, with only those variables that it needs. It does not die with the calling
 * thread, so a handle may pass between threads. */
MUST_CHECK int supervisor_spawn(struct supervisor_handle *handle, struct error *err);

/* The same with no exec, for a process with one thread that has read no secret yet. The child wipes
 * the other variables, and exits with what `serve` returns. */
MUST_CHECK int supervisor_fork(struct supervisor_handle *handle, int (*serve)(void),
                               struct error *err);

/* For a pool: boots a VM from spec_vm() and its image, and waits until its guest is ready
 * or `cancel` is readable. The guest is sent no entropy, time or command. If the VM ends later, the
 * lifeline becomes readable. */
MUST_CHECK int supervisor_prewarm(struct supervisor_handle *handle, json_object *vm,
                                  const struct image *image, bool expects_python, int cancel,
                                  struct error *err);

/* Asks a prewarmed supervisor whether its VM still runs. Its lifeline can be a moment late. */
bool supervisor_is_ready(struct supervisor_handle *handle);

/* Ends the sandbox, unless it is detached, and waits until its processes have gone. A handle that
 * was detached is only closed: take its `process` first, to reap it later. */
void supervisor_destroy(struct supervisor_handle *handle);
#define SCOPED_SUPERVISOR SCOPED(supervisor_destroy)

/* The rest is for vmm/sandbox, and for the server's spawner. */

/* Runs mayfly-supervisor on its ends of the lifeline and the launcher. `spawner` is -1, or a socket
 * to the spawner that is calling: the supervisor is then a child of the server. */
MUST_CHECK int supervisor_exec(const int sockets[2], int spawner, struct child *process,
                               struct error *err);

/* Sends one of the requests above, which it takes. */
MUST_CHECK int supervisor_send(struct supervisor_handle *handle, const char *op,
                               json_object *request, const struct message_fds *fds,
                               struct error *err);

/* The same for "boot". */
MUST_CHECK int supervisor_send_boot(struct supervisor_handle *handle, json_object *request,
                                    const struct message_fds *fds, const struct layer_files *layers,
                                    struct error *err);

/* The variables that a gateway needs for a plan's "sources", in a file in memory: NAME=VALUE, each
 * with a NUL. The supervisor passes it on unread. */
MUST_CHECK int supervisor_gateway_environment(json_object *sources, struct error *err);
