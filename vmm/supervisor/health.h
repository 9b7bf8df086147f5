/* Measures the VM, enforces its CPU time, and notices a guest that has hung. */
#pragma once

#include "vmm/engine/engine.h"
#include "vmm/protocol/link.h"

/* A session keeps one hour of samples. */
#define SAMPLE_INTERVAL (5 * SECOND)
#define SAMPLES_MAX 720

struct supervisor;

struct health {
    struct vm_usage usage; /* CPU time counts from the start of the work */
    int64_t cpu_before;
    int64_t cpu_check_at;

    int64_t ask_at;
    int64_t answer_due; /* 0 unless an answer is awaited */

    int64_t sampled_at;
    int64_t cpu_at_sample;
    size_t sample_count; /* ever taken; `samples` is a ring */
    struct sample {
        int64_t time;
        double cpu_percent;       /* of all its CPUs since the last sample, measured on the host */
        struct guest_usage usage; /* as the guest reports it, capped at the VM's size */
    } samples[SAMPLES_MAX];
};

/* Call when the guest has been sent HELLO. */
void health_expect_welcome(struct health *health, int64_t timeout);
void health_begin(struct supervisor *s);
/* Brings `usage` up to date. */
void health_measure(struct supervisor *s);

void health_note_frame(struct supervisor *s);
MUST_CHECK int health_take_sample(struct supervisor *s, const struct frame *frame,
                                  struct error *err);
void health_check_cpu_time(struct supervisor *s);
/* Asks the guest for a sign of life when that is due, and fails if none comes. */
MUST_CHECK int health_advance(struct supervisor *s, struct error *err);

/* Oldest first. */
json_object *health_describe_samples(const struct health *health);
