/* Puts one event of a task into plain words. */
#pragma once

#include "vmm/review/story_step.h"
#include "vmm/review/task_log.h"

/* `step` is all zeros, and is left with no title if there is nothing to tell. */
void story_describe_event(const struct task_event *event, struct story_step *step);
