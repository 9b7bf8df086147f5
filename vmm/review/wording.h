/* Phrases about records, for reports and for a suggested policy's comments. They hold the log's
 * text as it is, so they are not yet safe to show. The caller frees them. */
#pragma once

#include "vmm/review/task_log.h"

/* From a "caller" or a "by". */
char *wording_of_person(json_object *person);
/* A list of words, quoted as for a shell. */
char *wording_of_command(json_object *command);
/* What a call asked for, in a few words: "the tool pay". */
char *wording_of_call(const struct task_call *call);
/* "GET example.org:443/path", or for a connection only its target. */
char *wording_of_egress(json_object *record);
/* What was refused, and why. Returns NULL if the event refuses nothing new. */
char *wording_of_denial(const struct task_event *event);
