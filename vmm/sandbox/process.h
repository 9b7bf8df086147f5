/*
 * Runs one command over a control connection. The host enforces every deadline itself. It takes
 * only the command's output and exit status from the guest.
 */
#pragma once

#include "vmm/protocol/agent_process.h"
#include "vmm/sandbox/streams.h"

/* Descriptors are borrowed, and are -1 when not used. The caller ignores SIGPIPE. */
struct process_io {
    int input; /* read until it ends; without it, stdin is `input_data` */
    const char *input_data;
    size_t input_size;

    int outputs[2];    /* stdout and stderr; one without a descriptor is captured */
    size_t max_output; /* for each captured stream */
    bool merge_stderr; /* into stdout, in the order of writing */

    bool terminal;
    int window;  /* a host terminal, whose size is copied to the guest's */
    int resized; /* an eventfd, signalled when that size changes */
};
#define PROCESS_IO_NONE                                                                            \
    ((struct process_io){.input = -1, .outputs = {-1, -1}, .window = -1, .resized = -1})

struct process_spec {
    const char *const *command; /* these two end with NULL */
    const char *const *env;
    const char *workdir;
    bool make_workdir;
    const char *user; /* NULL for root */
    struct process_io io;

    int64_t timeout;  /* or NO_DEADLINE */
    int64_t cpu_time; /* 0 for no limit; otherwise the next two are needed */
    unsigned cpus;
    int64_t (*cpu_used)(void *context);
    int64_t silence_max; /* how long the guest may take to reply */

    /* These may be NULL. `tap` sees every byte of stdin (0), stdout (1) and stderr (2). */
    void (*on_start)(void *context);
    void (*tap)(void *context, int stream, const void *data, size_t size);
    void *context;
};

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
};

void process_outcome_free(struct process_outcome *outcome);

/* Only queues the request, so that it can be sent together with other frames. */
MUST_CHECK int process_request(struct link *link, const struct process_spec *spec,
                               struct error *err);
/*
 * Moves the process's streams until it has ended and all its output has arrived. Children that it
 * left running are killed if they hold the output open. `outcome` starts as zeros, and keeps the
 * output so far even on failure. A command that cannot start fails with the agent's code, such as
 * ERROR_COMMAND_NOT_FOUND.
 */
MUST_CHECK int process_follow(struct link *link, const struct process_spec *spec,
                              struct process_outcome *outcome, struct error *err);
/*
 * Call after process_follow(), to write the remaining output to its readers. This needs no guest,
 * so destroy the VM first. If the command ended by itself, this waits without limit. Otherwise it
 * gives up on readers that stall for 5 s.
 */
MUST_CHECK int process_deliver(struct process_outcome *outcome, int cancel, struct error *err);
