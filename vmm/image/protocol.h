/*
 * How the supervisor talks to its two helpers.
 *
 * The converter reads a JSON request, asks for the files that it needs, writes its output, and
 * leaves a JSON answer. The registry client writes each file that it is asked for into a pipe.
 *
 * A request has "job", "max_size", "quota", "parent_layers" and "source_layers", and the members
 * that its job lists below. An answer is {"error": {"code", "message"}} or has the job's members.
 *
 * A job that makes an image writes its new layers to the output, end to end, and announces each.
 * The mask's ranges follow the last layer. Its answer has "layers", "mask_ranges", "files" and
 * "dropped_attributes".
 */
#pragma once

#include <stdbool.h>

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

enum converter_job {
    /* Request: "name", "select". Answer: "settings", "manifest_digest", "dropped_history". */
    CONVERT_FOLDER,
    CONVERT_ARCHIVE,
    /* Request: "reference", "known". Answer: "unchanged", or those three and "blobs". */
    CONVERT_MANIFEST,
    CONVERT_BLOBS,  /* Request: "blobs", an array of {"digest", "size"} */
    CONVERT_STEP,   /* Request: "has_input", "copy" */
    CONVERT_EXPORT, /* Request: "config", "annotations". The output is an OCI archive. */
};

static inline bool converter_job_makes_image(enum converter_job job)
{
    return job != CONVERT_MANIFEST && job != CONVERT_EXPORT;
}

enum converter_fd {
    CONVERTER_REQUEST,
    CONVERTER_ANSWER,
    CONVERTER_STDERR,
    CONVERTER_CONTROL,
    CONVERTER_OUTPUT,
    CONVERTER_SPOOL, /* file contents, until their layer is written */
    CONVERTER_COPY,  /* an archive that came compressed or through a pipe */
    CONVERTER_INPUT, /* the archive, or a step's input */
    CONVERTER_FD_COUNT,
};

enum image_message_type {
    IMAGE_OPEN = 1,   /* asks for the file `text`; to the registry client, it carries the pipe */
    IMAGE_PACK,       /* asks for the whole folder as a tar stream */
    IMAGE_OPEN_LAYER, /* asks for stored layer number `done`: the parent's, then the source's */
    IMAGE_ADD_LAYER,  /* the next `total` bytes of output are a layer, on top of `done` others */
    IMAGE_FILE,       /* the reply to those, with no descriptor if there is no such file */
    IMAGE_PROGRESS,   /* `done` of `total` bytes; a total of 0 is unknown */
    IMAGE_FAILED,     /* from the registry client: `code` and `text` */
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
