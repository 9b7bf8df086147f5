/* Gathers the facts that a decision rests on. It starts nothing and fetches nothing. */
#pragma once

#include "vmm/supervisor/sandbox.h"

struct survey {
    struct policy_request question; /* all but the history */
    const char *override;           /* see tool_call_override() */

    /* What would stop the task even if it is allowed; it has a code if there is one. A denial is
     * the better answer, since it says nothing about what this host has. */
    struct error obstacle;
    bool bad_input; /* the obstacle is the tool's input */

    struct task *task;
    struct policy_copy *copies;
    json_object *texts; /* holds the question's paths */
};

/* Makes the request's `input_file`, if it has one, the tool's input. The audit log is open. A file
 * that the policy does not grant stays unread, since the log records the input before the decision.
 * survey_take() reports any failure. */
void survey_read_input_file(struct task *task);

/* Also gives the task its tool, engine, image and command, as far as they can be had. */
MUST_CHECK int survey_take(struct survey *survey, struct task *task, struct error *err);
void survey_free(struct survey *survey);

void survey_note_obstacle(struct survey *survey, const struct error *err);
/* Completes the task's command from its image, which is open. */
MUST_CHECK int survey_resolve_command(struct task *task, struct error *err);
