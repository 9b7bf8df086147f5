/*
 * Requests to the spawner: the unconfined process that does what the confined server may not
 * (vmm/server/spawner.c). Only the server is attached to one. Any other program does these things
 * itself.
 *
 * A request is one datagram. Its first descriptor is a socket for the reply, so that any number of
 * threads can wait for theirs at once.
 */
#pragma once

#include <limits.h>

#include "vmm/base/child.h"
#include "vmm/base/message.h"

#define SPAWNER_PROCESS "mayfly-spawner"

/* "a, b; c -> d" has the texts or numbers a and b, and the descriptor c. Its reply has d. */
enum spawner_op {
    /* Processes, which become children of the server */
    SPAWNER_SUPERVISOR, /* ; lifeline, launcher -> child */
    SPAWNER_HOOK,       /* hook_digest(), approval id; stdin -> child */

    /* Jobs that start a jail */
    SPAWNER_PULL,       /* image name, queue */
    SPAWNER_PROBE_KVM,  /* */
    SPAWNER_PROBE_JAIL, /* layers */

    /* Files. Paths are absolute, and have no links in them, except for a policy's. */
    SPAWNER_LOAD_POLICY, /* path. Grants what the policy names. */
    SPAWNER_ADOPT_LOG,   /* path, key file or "". Grants them if that key sealed that log. */
    SPAWNER_SAVE_KEYS,   /* ; the new file of keys */
    SPAWNER_OPEN,        /* path, flags -> file */
    SPAWNER_LINK,        /* from, to */
    SPAWNER_RENAME,      /* from, to */
    SPAWNER_UNLINK,      /* path */

    /* Sockets */
    SPAWNER_CONNECT, /* whether for a pidfd; sandbox's folder -> control connection, or pidfd */
    SPAWNER_RESOLVE, /* host -> its addresses, with commas between them */

    /* From a supervisor, which does not trust the server either */
    SPAWNER_CHECK_VM,    /* libvirt URI or "", allow_weak_jail */
    SPAWNER_CHECK_LOG,   /* path, key file or "" */
    SPAWNER_ENVIRONMENT, /* ; the secrets' sources -> the gateway's environment */

    /* New requests go last, since after an upgrade a new supervisor may meet an old spawner. */
    SPAWNER_PRIVATE_IMAGE, /* ; request, input -> answer: see vmm/server/private_images.h */

    SPAWNER_OP_COUNT,
};

struct spawner_request {
    uint32_t op;
    uint32_t number;
    char texts[2][PATH_MAX];
};

struct spawner_reply {
    struct error error; /* has no code after a success */
    int error_number;
    pid_t pid;
    char text[1024];
};

/* One call. Start from SPAWNER_CALL(). */
struct spawner_call {
    enum spawner_op op;
    const char *texts[2]; /* NULL is "" */
    uint32_t number;
    struct message_fds fds; /* borrowed */
    const int *cancel;      /* NULL, or a descriptor that interrupts a pull when it is readable */

    int fd; /* from the reply, or -1. The caller closes it. */
    struct spawner_reply reply;
};
#define SPAWNER_CALL(...) ((struct spawner_call){.fd = -1, .op = __VA_ARGS__})

/* Call it once, before any thread starts. */
void spawner_attach(int socket);
bool spawner_is_attached(void);

/* A failure also sets errno. */
MUST_CHECK int spawner_call(struct spawner_call *call, struct error *err);
/* The same over another socket than the attached one. */
MUST_CHECK int spawner_call_over(int socket, struct spawner_call *call, struct error *err);
/* For the requests that start a process. */
MUST_CHECK int spawner_start_child(struct spawner_call *call, struct child *child,
                                   struct error *err);
