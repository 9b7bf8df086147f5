/* Runs one command through a supervisor, which keeps its deadlines, and moves its streams to and
 * from the caller's descriptors or memory. */
#pragma once

#include "vmm/base/json.h"
#include "vmm/sandbox/output_tail.h"
#include "vmm/sandbox/streams.h"

/* Accounts for memory that a command's output takes. A failure ends the command. */
struct output_budget {
    int (*hold)(struct output_budget *budget, size_t size, struct error *err);
};

/* Is given each piece of a command's output as it arrives. */
struct output_listener {
    void (*hear)(struct output_listener *listener, const char *data, size_t size);
};

/* Descriptors are borrowed, and are -1 when not used. The caller ignores SIGPIPE. */
struct process_io {
    int input; /* read until it ends; without it, stdin is `input_data` */
    const char *input_data;
    size_t input_size;

    int outputs[2];    /* stdout and stderr; one without a descriptor is captured */
    size_t max_output; /* for each captured stream */
    bool merge_stderr; /* into stdout, in the order of writing */

    bool terminal;
    struct output_budget *budget;     /* or NULL; for what is captured */
    struct output_tail *tail;         /* or NULL; gets a copy of the output */
    struct output_listener *listener; /* or NULL */
    int window;                       /* a host terminal, whose size is copied to the guest's */
    int resized;                      /* an eventfd, signalled when that size changes */
};
#define PROCESS_IO_NONE                                                                            \
    ((struct process_io){.input = -1, .outputs = {-1, -1}, .window = -1, .resized = -1})

enum process_limit {
    LIMIT_NONE,
    LIMIT_TIMEOUT,
    LIMIT_CPU_TIME,
};

struct process_outcome {
    int64_t started_at; /* clock_now() times; 0 if it did not happen */
    int64_t ended_at;
    enum process_limit limit; /* the limit that killed it; if none, see the next two */
    int exit_code;
    int signal;
    int64_t oom_kills;
    struct capture outputs[2];
    struct output_stream output_streams[2]; /* these buffer output for a slow reader */
    struct process *running;                /* from process_start() until it has ended */
};

void process_outcome_free(struct process_outcome *outcome);

struct sandbox_client;
struct sandbox_result;
struct stream_digest;

/* Sends "exec" with `request`, which it takes and completes from `io`, and waits until the command
 * runs. `digests` is NULL, or three that get every byte of stdin, stdout and stderr. A command that
 * cannot start fails with the agent's code, such as ERROR_COMMAND_NOT_FOUND. */
MUST_CHECK int process_start(const struct sandbox_client *client, json_object *request,
                             const struct process_io *io, struct stream_digest *digests,
                             struct sandbox_result *result, struct error *err);

/* Moves the streams until the command has ended and all its output has arrived, and sets the
 * result's status. The result keeps the output so far even on failure. */
MUST_CHECK int process_follow(struct sandbox_result *result, struct error *err);

/* Fails the result: as "spawn_failed" if `err` is why a command could not start, and otherwise with
 * `status`, an enum sandbox_status. */
void process_fail(struct sandbox_result *result, int status, const struct error *err);

/* Takes the usage and the denials from an exit or an end report. */
void process_read_usage(struct sandbox_result *result, json_object *report);

/*
 * Call after process_follow(), to write the remaining output to its readers. This needs no guest,
 * so destroy the VM first. If the command ended by itself, this waits without limit. Otherwise it
 * gives up on readers that stall for 5 s.
 */
MUST_CHECK int process_deliver(struct process_outcome *outcome, int cancel, struct error *err);
