/* How a pull may use the network and credentials. All zeros is the default. */
#pragma once

#include <stdbool.h>

struct fetch_options {
    bool plain_http; /* for a registry that is not on loopback */
    /* Someone under a policy chose the image. Its registry then cannot lead the pull to a private
     * address, or to another registry with the operator's credentials. */
    bool is_restricted;
    /* If set, these go to the image's own registry, and no stored credentials are used. */
    const char *user;
    const char *password;
};
