/* E2B's API, and the handlers of its routes. */
#pragma once

#include "vmm/server/front.h"

extern const struct front front_e2b;

/* The control plane, for which the API key is the credential. */
int lifecycle_create(struct http_call *call, struct error *err);
int lifecycle_connect(struct http_call *call, struct error *err);
int lifecycle_describe(struct http_call *call, struct error *err);
int lifecycle_kill(struct http_call *call, struct error *err);
int lifecycle_set_timeout(struct http_call *call, struct error *err);
int lifecycle_update_network(struct http_call *call, struct error *err);
int lifecycle_metrics(struct http_call *call, struct error *err);
int listing_sandboxes(struct http_call *call, struct error *err);
int listing_running(struct http_call *call, struct error *err);
int listing_snapshots(struct http_call *call, struct error *err);
int copies_pause(struct http_call *call, struct error *err);
int copies_fork(struct http_call *call, struct error *err);
int copies_keep_snapshot(struct http_call *call, struct error *err);
int copies_remove_snapshot(struct http_call *call, struct error *err);

/* The data plane, for which a sandbox's token is the credential. */
int processes_serve(struct http_call *call, struct error *err);
int filesystem_serve(struct http_call *call, struct error *err);
int transfer_download(struct http_call *call, struct error *err);
int transfer_upload(struct http_call *call, struct error *err);
int contexts_execute(struct http_call *call, struct error *err);
int contexts_create(struct http_call *call, struct error *err);
int contexts_list(struct http_call *call, struct error *err);
int contexts_restart(struct http_call *call, struct error *err);
int contexts_remove(struct http_call *call, struct error *err);
