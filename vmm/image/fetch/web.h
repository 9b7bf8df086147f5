/* HTTP requests, with checked redirects, and retries after transient failures. */
#pragma once

#include <curl/curl.h>

#include "vmm/base/buffer.h"
#include "vmm/base/sha256.h"
#include "vmm/image/fetch/challenge.h"

struct web_origin {
    bool tls;
    char host[320]; /* HOST:PORT */
};
bool web_origin_equal(const struct web_origin *first, const struct web_origin *second);

/* The client for one registry or mirror, and for wherever that points. */
struct web {
    const char *registry;    /* HOST[:PORT] */
    bool plain_http;         /* to any host */
    bool local;              /* the registry is on loopback, so plain HTTP may go there */
    bool has_no_tls;         /* its settings say so, and plain HTTP may go to its host */
    bool is_restricted;      /* a registry at a public address may not point to a private one */
    const struct buffer *ca; /* further roots, as PEM */

    CURL *curl;
    bool is_public;  /* the registry has been dialled at a public address */
    bool tls_failed; /* the last request reached a port that does not speak TLS */
    bool refused;    /* the last request could not connect */
};

struct web_request {
    const char *url;
    const char *accept;        /* or NULL */
    const char *authorization; /* or NULL; sent only to the scheme, host and port of `url` */
    const struct web_origin *delegate; /* or NULL: where a redirect takes the next one instead */
    const char *delegate_authorization;
    const char *form;      /* to POST, or NULL; never redirected */
    int sink;              /* takes a successful body; -1 to keep it in the response */
    const char *token_for; /* a registry, or NULL. Without TLS, the request must go to its host. */
    bool is_head;
    bool has_fallback; /* do not retry, since another host can be asked */
    bool may_lack_tls; /* do not retry after `tls_failed` or `refused` */
};

/* Start with all zeros. Passing it again for the same file resumes the download. */
struct web_response {
    long status;
    bool elsewhere; /* it came from another origin than the one that was asked */
    struct web_origin origin;
    char path[512];     /* of the last request, cut to fit */
    struct buffer body; /* what did not go to the sink */
    struct challenge challenge;
    char digest[80]; /* Docker-Content-Digest */

    uint64_t delivered; /* bytes written to the sink */
    struct sha256 hash; /* of those bytes; the caller begins it */
    bool abandoned;     /* the sink's reader has closed it */
};
void web_response_free(struct web_response *response);

MUST_CHECK int web_open(struct web *web, struct error *err);
void web_close(struct web *web);

/* Succeeds once there is a final response, of any status. */
MUST_CHECK int web_fetch(struct web *web, const struct web_request *request,
                         struct web_response *response, struct error *err);
