/* Answers with a run's or a sandbox's output as it comes: lines of JSON, or server-sent events. */
#pragma once

#include "vmm/sandbox/client.h"
#include "vmm/server/api/native/run.h"

/* `outputs` are the reading ends of stdout and stderr. It ends with the result, or fails. */
MUST_CHECK int events_send_run(const struct http_call *call, struct run *run, const int outputs[2],
                               struct error *err);
/* Relays a supervisor's "logs". It ends with an "end" event when the sandbox ends or pauses, or
 * fails if the caller's key is revoked. */
MUST_CHECK int events_send_log(const struct http_call *call, struct attachment *logs,
                               struct error *err);
/* Writes the first `size` bytes of a finished run's result to an answer that is a stream. */
MUST_CHECK int events_write_result(const struct http_call *call, struct run *run, size_t size,
                                   struct error *err);
