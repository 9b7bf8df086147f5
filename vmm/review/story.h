/* The story of one task, for `mayfly audit report`: a summary, and then each event in order. */
#pragma once

#include "vmm/review/story_step.h"
#include "vmm/review/tally.h"
#include "vmm/review/task_log.h"

enum story_topic {
    TOPIC_CALLERS,
    TOPIC_RAN,
    TOPIC_HOSTS,
    TOPIC_SECRETS,
    TOPIC_APPROVALS,
    TOPIC_FAILURES,
    TOPIC_DENIALS,
    TOPIC_EGRESS_DENIALS, /* apart, so that a guest cannot crowd the others out */
    TOPIC_COUNT,
};

/* Set `format`, and leave the rest zero. */
struct story {
    const struct story_format *format;
    struct task_chain chain;

    const char *task;
    FILE *steps;   /* an unnamed file, in which they wait until the summary is known */
    char *section; /* the id of the call that the last step was of */
    bool has_shown_break;
    uint64_t calls;
    uint64_t files[2]; /* in, and out */
    uint64_t bytes[2]; /* sent to hosts, and received */
    char period[2][sizeof(((struct story_step *)NULL)->time)];
    struct tally topics[TOPIC_COUNT];
};

MUST_CHECK int story_read(struct story *story, const struct task_query *query, struct error *err);
MUST_CHECK int story_write(struct story *story, FILE *out, struct error *err);
void story_free(struct story *story);
