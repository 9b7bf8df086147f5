/* One build, from its base to its image. queue.h runs it. */
#pragma once

#include "vmm/server/api/e2b/templates/build_log.h"

struct build_job {
    struct tenant *tenant; /* as it was when the build got its turn */
    char *peer;
    json_object *template; /* {id, name} */
    json_object *build;    /* a copy of its record, which gains what it inherits from its base */
    json_object *order;    /* the body that started it. It may hold a registry's password. */
    struct build_log log;
    int cancel; /* an eventfd */
};

/* Stores the build's image under its id. After a failure the log's step is the one at fault. Call
 * it with the key's turn. */
MUST_CHECK int build_job_run(struct build_job *job, struct error *err);
