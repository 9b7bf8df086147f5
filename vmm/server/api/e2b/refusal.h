/* An error, as E2B's clients expect it. */
#pragma once

#include "vmm/base/json.h"

struct refusal {
    unsigned status;
    const char *rpc_code;
    const char *message; /* borrowed from the error */
};

/* `status` is what the rest of the server would answer. */
struct refusal refusal_of(unsigned status, const struct error *err);
/* In the form of every route but the Connect services. */
json_object *refusal_json(struct refusal refusal);
