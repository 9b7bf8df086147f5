/*
 * How the supervisor talks to its two helpers.
 *
 * The converter reads a JSON request, asks for the files that it needs, writes a SquashFS image,
 * and leaves a JSON answer. The registry client writes each file that it is asked for into a pipe.
 *
 * Request: {"source": "folder" | "archive" | "registry" | "changes", "max_size", "name", "select",
 *           "reference", "known"}
 * Answer:  {"error": {"code", "message"}}, {"unchanged": true}, or {"files", "dropped_attributes",
 *           "manifest_digest", "env", "entrypoint", "cmd", "user", "workdir"}
 */
#pragma once

#include "vmm/base/error.h"

#define CONVERTER_PROGRAM "mayfly-convert"
#define FETCHER_PROGRAM "mayfly-fetch"
/* The argv[0] with which that program finds credentials, and the client's socket to it. */
#define LOGIN_PROCESS "mayfly-login"
#define FETCHER_FD_LOGIN 3

/* The converter's exit status when the disk has no room even for its answer. */
#define CONVERTER_EXIT_DISK_FULL 3
/* Its exit status when it reaches CONVERTER_MEMORY_MAX. */
#define CONVERTER_EXIT_NO_MEMORY 4

enum converter_fd {
    CONVERTER_REQUEST,
    CONVERTER_ANSWER,
    CONVERTER_STDERR,
    CONVERTER_CONTROL,
    CONVERTER_OUTPUT,
    CONVERTER_SPOOL, /* file contents, until it is known which of them survive */
    CONVERTER_COPY,  /* an archive that came compressed or through a pipe */
    CONVERTER_INPUT, /* the archive, or the layer of changes */
    CONVERTER_BASE,  /* the image under the changes */
    CONVERTER_FD_COUNT,
};

enum image_message_type {
    IMAGE_OPEN = 1, /* asks for the file `text`; to the registry client, it carries the pipe */
    IMAGE_PACK,     /* asks for the whole folder as a tar stream */
    IMAGE_FILE,     /* the reply to both, with no descriptor if there is no such file */
    IMAGE_PROGRESS, /* `done` of `total` bytes; a total of 0 is unknown */
    IMAGE_FAILED,   /* from the registry client: `code` and `text` */
};

/* One packet on a SOCK_SEQPACKET socket. */
struct image_message {
    uint64_t type;
    uint64_t done;
    uint64_t total;
    char code[32];
    char text[ERROR_MESSAGE_MAX];
};

/* `fd` may be -1. Fails with errno. */
MUST_CHECK int image_message_send(int socket, const struct image_message *message, int fd);
/* Returns 1, or 0 once the peer has gone. The strings end in NUL. With a NULL `fd`, a descriptor
 * that was sent along is dropped. */
MUST_CHECK int image_message_receive(int socket, struct image_message *message, int *fd);

/* Sets `err` from the error that a helper reported. A code that helpers do not use becomes
 * ERROR_BAD_IMAGE. */
void image_error_adopt(struct error *err, const char *code, const char *message);

#define fail_pull_interrupted(err) fail(err, ERROR_INTERRUPTED, "the pull was interrupted")
