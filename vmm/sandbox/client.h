/* A front end's side of the control protocol. control.h lists the operations. */
#pragma once

#include "vmm/copy/files.h"
#include "vmm/sandbox/control.h"
#include "vmm/sandbox/store.h"

/* Where to reach one supervisor. The descriptors are borrowed, and threads may share them. */
struct sandbox_client {
    int folder;   /* the sandbox's, which has its control socket */
    int launcher; /* or instead, from a struct supervisor_handle; otherwise -1 */
    int cancel;   /* when readable, ends any wait with ERROR_INTERRUPTED; may be -1 */
    bool
        names_caller; /* the audit log is to say that this process asked, not the sandbox's owner */
};
#define CLIENT_OF(entry, cancel_fd)                                                                \
    ((struct sandbox_client){(entry)->folder, -1, .cancel = (cancel_fd)})

/* Opens a connection, with its request queued. Takes `request`, which may be NULL. The caller
 * closes `link`. A sandbox that has ended or is paused fails with ERROR_SESSION_ENDED. */
MUST_CHECK int client_dial(const struct sandbox_client *client, struct link *link, const char *op,
                           json_object *request, struct error *err);
/* One whole operation. Returns its answer. */
MUST_CHECK json_object *client_call(const struct sandbox_client *client, const char *op,
                                    json_object *request, struct error *err);
/* The same, for an operation whose answer is empty. */
MUST_CHECK int client_do(const struct sandbox_client *client, const char *op, json_object *request,
                         struct error *err);

/* Ends a sandbox in any state, or removes a snapshot, and waits until that is in the audit log.
 * `reason` is a word for the log, and `by` (borrowed, or NULL) says who asked. */
MUST_CHECK int client_kill(struct sandbox_entry *entry, const char *reason, json_object *by,
                           struct error *err);

/* Sends data to a command's stdin, and with `close` ends it. Takes `target`. Waits while the
 * command is not reading, and fails with ERROR_TIMED_OUT after 60 s without progress. */
MUST_CHECK int client_send_input(const struct sandbox_client *client, json_object *target,
                                 const void *data, size_t size, bool close, struct error *err);

/* A connection on which output arrives: of exec, attach, cell or logs. */
struct attachment {
    struct link link;
    json_object *answer; /* to the request */
    json_object *exit;   /* the EXITED frame, once it has come */
    size_t owed[2];      /* stdout and stderr that have had no credit yet */
    char gap[80];
};
#define ATTACHMENT_NONE ((struct attachment){.link.fd = -1})

enum attachment_event {
    ATTACHMENT_IDLE,
    ATTACHMENT_STDOUT,
    ATTACHMENT_STDERR,
    ATTACHMENT_GAP, /* output was dropped here; the data is a line of text that says how much */
    ATTACHMENT_ENDED,
};

/* Sends the request, which it takes, and waits for the answer. */
MUST_CHECK int attachment_open(struct attachment *attachment, const struct sandbox_client *client,
                               const char *op, json_object *request, struct error *err);
void attachment_close(struct attachment *attachment);
#define SCOPED_ATTACHMENT SCOPED(attachment_close)

/* Waits for the next event, or returns ATTACHMENT_IDLE at the deadline. The frame's data lasts
 * until the next call, which gives the credit for it. */
MUST_CHECK int attachment_next(struct attachment *attachment, struct frame *frame, int64_t deadline,
                               struct error *err);
/* Sends a signal to the command, if it still runs. */
void attachment_signal(struct attachment *attachment, int signal);

/* For a caller with a poll loop. attachment_take() returns an event from what link_read() has read.
 * attachment_give_credit() queues credit for an output, less the bytes that are still `waiting`. */
MUST_CHECK int attachment_take(struct attachment *attachment, struct frame *frame,
                               struct error *err);
void attachment_give_credit(struct attachment *attachment, size_t output, size_t waiting);

/* A copier's `connect`, with a struct sandbox_client as its context. */
MUST_CHECK int client_connect_copy(const void *client, const char *call, const char *path,
                                   struct link *link, struct error *err);

/* For the server's spawner: a connection to the control socket in a sandbox's folder, and a pidfd
 * for the supervisor at its other end, or -1. */
MUST_CHECK int client_connect_folder(int folder, struct error *err);
MUST_CHECK int client_open_peer(int connection);
