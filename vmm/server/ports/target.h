/* Which sandbox and port a request to the server is for. This checks no credential. */
#pragma once

#include "vmm/sandbox/id.h"
#include "vmm/server/exchange.h"

/* E2B's own ports. The server answers for them, so the guest's are out of its reach. */
#define PORT_OF_ENVD 49983
#define PORT_OF_INTERPRETER 49999

#define HOST_SIZE_MAX 300

struct port_target {
    char id[SANDBOX_ID_SIZE];
    uint16_t port;
    /* PORT-ID.DOMAIN[:PORT] in lower case. Empty if headers named the port: the request has then
     * come to the API's own origin. */
    char host[HOST_SIZE_MAX];
    bool is_https;
};

/* Returns 1 for a request to a guest's port, and 0 for one to the API. Fails for one that is meant
 * for a port, but does not name it properly. */
MUST_CHECK int port_target_read(const struct exchange *x, struct port_target *target,
                                struct error *err);
/* Whether an address, from its two slashes on, names the port's own host. */
bool port_url_is_own(const struct port_target *target, const char *url);
/* Whether text has only the characters of a host name and its port. */
bool port_host_is_plain(const char *text);
