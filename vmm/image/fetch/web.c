#include "vmm/image/fetch/web.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/egress/address.h"
#include "vmm/image/reference.h"

#define BODY_MAX MIB /* a token, or an error */
#define REDIRECTS_MAX 10
#define STALLED_TRIES_MAX 5 /* in a row, with no new byte */
#define TRIES_MAX 200
#define FIRST_PAUSE (200 * MILLISECOND)
#define RETRY_AFTER_MAX 30 /* seconds; told to wait longer, we give up at once */
#define CONNECT_SECONDS 15L
#define STALL_SECONDS 60L

/* One request and its response. */
struct exchange {
    struct web *web;
    const struct web_request *request;
    struct web_response *response;
    struct web_origin origin;
    uint64_t position; /* in the file, of the next byte to come */
    bool began;
    bool wrong_range; /* the server sent another range than we asked for */
    bool is_private;  /* open_socket() has refused an address */
    CURLcode result;
    char detail[CURL_ERROR_SIZE];
};

int web_open(struct web *web, struct error *err)
{
    web->curl = curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK ? curl_easy_init() : NULL;
    return web->curl ? 0 : fail(err, ERROR_HOST_ERROR, "cannot start libcurl");
}

void web_close(struct web *web)
{
    curl_easy_cleanup(TAKE(web->curl));
}

void web_response_free(struct web_response *response)
{
    buffer_free(&response->body);
}

static const char *header_value(CURL *curl, const char *name, size_t index)
{
    struct curl_header *header;

    return curl_easy_header(curl, name, index, CURLH_HEADER, -1, &header) ? NULL : header->value;
}

bool web_origin_equal(const struct web_origin *first, const struct web_origin *second)
{
    return first->tls == second->tls && strcasecmp(first->host, second->host) == 0;
}

static bool parse_url(const char *url, struct web_origin *origin, char *path, size_t path_size)
{
    CURLU *parts = curl_url();
    char *scheme = NULL;
    char *host = NULL;
    char *port = NULL;
    char *rest = NULL;
    bool parsed = parts && !curl_url_set(parts, CURLUPART_URL, url, CURLU_DISALLOW_USER) &&
                  !curl_url_get(parts, CURLUPART_SCHEME, &scheme, 0) &&
                  !curl_url_get(parts, CURLUPART_HOST, &host, 0) &&
                  !curl_url_get(parts, CURLUPART_PORT, &port, CURLU_DEFAULT_PORT) &&
                  !curl_url_get(parts, CURLUPART_PATH, &rest, 0) &&
                  snprintf(origin->host, sizeof(origin->host), "%s:%s", host, port) <
                      (int)sizeof(origin->host);

    origin->tls = parsed && strcmp(scheme, "https") == 0;
    parsed = origin->tls || (parsed && strcmp(scheme, "http") == 0);
    curl_free(scheme);
    curl_free(host);
    curl_free(port);
    snprintf(path, path_size, "%s", rest ? rest : "");
    curl_free(rest);
    curl_url_cleanup(parts);
    return parsed;
}

static bool same_host(const char *first, const char *second)
{
    const char *end = *first == '[' ? "]" : ":";
    size_t length = strcspn(first, end);

    return length == strcspn(second, end) && strncasecmp(first, second, length) == 0;
}

static int fail_private(const char *host, struct error *err)
{
    return fail(err, ERROR_REGISTRY_ERROR,
                "the registry points to %s, which is a private address: under a policy it may not",
                host);
}

/* URLs stay out of messages: a signed one is a credential. */
static int check_url(struct exchange *exchange, const char *url, struct error *err)
{
    const struct web *web = exchange->web;
    const char *host = exchange->origin.host;

    if (!parse_url(url, &exchange->origin, exchange->response->path,
                   sizeof(exchange->response->path)))
        return fail(err, ERROR_REGISTRY_ERROR,
                    "the registry points to what is not an HTTP(S) address");
    /* Behind a proxy, open_socket() never learns where the registry is. */
    if (web->is_restricted && !web->local && image_registry_is_loopback(host))
        return fail_private(host, err);
    if (exchange->origin.tls || (web->local && image_registry_is_loopback(host)))
        return 0;
    /* The password would go to that host, and any token that it gives out to the registry. */
    if (exchange->request->token_for && !same_host(host, exchange->request->token_for))
        return fail(err, ERROR_REGISTRY_ERROR,
                    "the token service, %s, has no TLS and is not on the registry's own host",
                    host);
    if (!web->plain_http && !(web->has_no_tls && same_host(host, web->registry)))
        return fail(err, ERROR_REGISTRY_ERROR,
                    "the registry points to %s without TLS (--plain-http allows that)", host);
    return 0;
}

/* A server may ignore Range and start again, in which case what the sink has had is skipped. */
static bool locate_body(struct exchange *exchange, long status)
{
    const char *range = header_value(exchange->web->curl, "Content-Range", 0);

    if (status == 206 && range && strncasecmp(range, "bytes ", 6) == 0)
        exchange->position = strtoull(range + 6, NULL, 10);
    exchange->began = true;
    exchange->wrong_range = exchange->position > exchange->response->delivered;
    return !exchange->wrong_range;
}

static size_t take_body(char *data, size_t one, size_t size, void *context)
{
    struct exchange *exchange = context;
    struct web_response *response = exchange->response;
    long status = 0;

    (void)one;
    curl_easy_getinfo(exchange->web->curl, CURLINFO_RESPONSE_CODE, &status);
    if (exchange->request->sink < 0 || (status != 200 && status != 206)) {
        if (response->body.size + size > BODY_MAX)
            return 0;
        buffer_append(&response->body, data, size);
        return size;
    }
    if (!exchange->began && !locate_body(exchange, status))
        return 0;
    size_t skipped = MIN(size, response->delivered - exchange->position);
    response->abandoned = fd_write_all(exchange->request->sink, data + skipped, size - skipped) < 0;
    sha256_add(&response->hash, data + skipped, size - skipped);
    response->delivered += size - skipped;
    exchange->position += size;
    return response->abandoned ? 0 : size;
}

static void add_header(struct curl_slist **headers, const char *name, const char *value)
{
    if (!value)
        return;
    SCOPED_FREE char *line = text_format("%s: %s", name, value);
    *headers = curl_slist_append(*headers, line);
    memory_require(*headers);
}

/* Judges the address that is really dialled, so no name can change its meaning in between. */
static curl_socket_t open_socket(void *context, curlsocktype purpose, struct curl_sockaddr *address)
{
    struct exchange *exchange = context;
    struct web *web = exchange->web;
    struct ifaddrs *interfaces;

    (void)purpose;
    if (getifaddrs(&interfaces) < 0)
        return CURL_SOCKET_BAD;
    const bool is_public = address_is_elsewhere(&address->addr, interfaces);
    freeifaddrs(interfaces);
    web->is_public |= is_public && same_host(exchange->origin.host, web->registry);
    if (is_public || !web->is_public)
        return socket(address->family, address->socktype | SOCK_CLOEXEC, address->protocol);
    exchange->is_private = true;
    return CURL_SOCKET_BAD;
}

static void set_options(struct exchange *exchange, const char *url)
{
    CURL *curl = exchange->web->curl;
    const char *file = getenv("SSL_CERT_FILE");
    const char *folder = getenv("SSL_CERT_DIR");
    struct curl_blob roots = {exchange->web->ca->data, exchange->web->ca->size, CURL_BLOB_COPY};

    curl_easy_reset(curl);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "mayfly");
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)(256 * KIB));
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 100L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, STALL_SECONDS);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, exchange->detail);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, exchange);
    if (exchange->request->form)
        curl_easy_setopt(curl, CURLOPT_POSTFIELDS, exchange->request->form);
    if (image_registry_is_loopback(exchange->origin.host))
        curl_easy_setopt(curl, CURLOPT_PROXY, "");
    if (exchange->request->is_head)
        curl_easy_setopt(curl, CURLOPT_NOBODY, 1L);
    if (exchange->web->is_restricted) {
        curl_easy_setopt(curl, CURLOPT_OPENSOCKETFUNCTION, open_socket);
        curl_easy_setopt(curl, CURLOPT_OPENSOCKETDATA, exchange);
    }
    if (roots.len > 0)
        curl_easy_setopt(curl, CURLOPT_CAINFO_BLOB, &roots);
    else if (file && *file)
        curl_easy_setopt(curl, CURLOPT_CAINFO, file);
    if (folder && *folder)
        curl_easy_setopt(curl, CURLOPT_CAPATH, folder);
}

static const char *choose_authorization(const struct exchange *exchange)
{
    const struct web_request *request = exchange->request;

    if (!exchange->response->elsewhere)
        return request->authorization;
    return request->delegate && web_origin_equal(request->delegate, &exchange->origin)
               ? request->delegate_authorization
               : NULL;
}

static void perform(struct exchange *exchange, const char *url)
{
    CURL *curl = exchange->web->curl;
    struct web_response *response = exchange->response;
    struct curl_slist *headers = NULL;
    char range[32];

    snprintf(range, sizeof(range), "bytes=%" PRIu64 "-", response->delivered);
    add_header(&headers, "Range", response->delivered ? range : NULL);
    add_header(&headers, "Accept", exchange->request->accept);
    add_header(&headers, "Authorization", choose_authorization(exchange));
    set_options(exchange, url);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
    buffer_free(&response->body);
    exchange->result = curl_easy_perform(curl);
    curl_slist_free_all(headers);

    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &response->status);
    const char *value = header_value(curl, "Docker-Content-Digest", 0);
    snprintf(response->digest, sizeof(response->digest), "%s", value ? value : "");
    response->challenge = (struct challenge){0};
    for (size_t i = 0; (value = header_value(curl, "WWW-Authenticate", i)); i++)
        challenge_parse(&response->challenge, value);
}

/* Leaves the last exchange in `exchange`. */
static int follow_redirects(struct exchange *exchange, struct error *err)
{
    const struct exchange fresh = *exchange;
    SCOPED_FREE char *moved = NULL;
    struct web_origin first;

    for (int hop = 0; hop <= REDIRECTS_MAX; hop++) {
        const char *url = moved ? moved : fresh.request->url;
        char *next = NULL;

        *exchange = fresh;
        if (check_url(exchange, url, err) < 0)
            return -1;
        if (hop == 0)
            first = exchange->origin;
        /* After a redirect to another origin, never send the first one's credentials again, even
         * back to it. */
        fresh.response->elsewhere =
            (hop > 0 && fresh.response->elsewhere) || !web_origin_equal(&first, &exchange->origin);
        fresh.response->origin = exchange->origin;
        perform(exchange, url);
        if (exchange->is_private && exchange->result == CURLE_COULDNT_CONNECT)
            return fail_private(exchange->origin.host, err);
        curl_easy_getinfo(fresh.web->curl, CURLINFO_REDIRECT_URL, &next);
        if (exchange->result != CURLE_OK || !next || fresh.request->form)
            return 0;
        free(moved);
        moved = text_copy(next);
    }
    return fail(err, ERROR_REGISTRY_ERROR, "the registry redirects more than %d times",
                REDIRECTS_MAX);
}

static bool is_transient(const struct exchange *exchange)
{
    long status = exchange->response->status;

    switch (exchange->result) {
    case CURLE_OK:
        return status == 408 || status == 429 || (status >= 500 && status != 501);
    case CURLE_SSL_CONNECT_ERROR:
        /* This is OpenSSL's message when the server answers in plain HTTP. */
        return !strstr(exchange->detail, "wrong version number");
    case CURLE_COULDNT_CONNECT:
    case CURLE_OPERATION_TIMEDOUT:
    case CURLE_PARTIAL_FILE:
    case CURLE_GOT_NOTHING:
    case CURLE_SEND_ERROR:
    case CURLE_RECV_ERROR:
    case CURLE_HTTP2:
    case CURLE_HTTP2_STREAM:
        return true;
    default:
        return false;
    }
}

/* Waits, and returns true, if the exchange is worth another try. */
static bool pause_for_retry(const struct exchange *exchange, int stalled)
{
    curl_off_t asked = 0;

    curl_easy_getinfo(exchange->web->curl, CURLINFO_RETRY_AFTER, &asked);
    if (!is_transient(exchange) || stalled >= STALLED_TRIES_MAX || asked > RETRY_AFTER_MAX)
        return false;
    int64_t pause = MAX(MAX(asked, 0) * SECOND, (FIRST_PAUSE << stalled) / 2);
    nanosleep(&(struct timespec){pause / SECOND, pause % SECOND}, NULL);
    return true;
}

static int explain(const struct exchange *exchange, struct error *err)
{
    const char *host = exchange->origin.host;
    const char *cause = *exchange->detail ? exchange->detail : curl_easy_strerror(exchange->result);

    if (exchange->result == CURLE_OK || exchange->response->abandoned)
        return 0;
    if (exchange->result == CURLE_WRITE_ERROR)
        cause = exchange->wrong_range ? "it sent the wrong range" : "its answer is over 1 MiB";
    if (exchange->result == CURLE_PEER_FAILED_VERIFICATION)
        return fail(err, ERROR_REGISTRY_ERROR,
                    "cannot trust %s: %s (SSL_CERT_FILE names other roots)", host, cause);
    return fail(err, ERROR_REGISTRY_ERROR, "cannot fetch from %s: %s%s", host, cause,
                exchange->web->tls_failed ? " (if it has no TLS, --plain-http allows that)" : "");
}

int web_fetch(struct web *web, const struct web_request *request, struct web_response *response,
              struct error *err)
{
    for (int tries = 1, stalled = 0;; tries++) {
        struct exchange exchange = {.web = web, .request = request, .response = response};
        uint64_t before = response->delivered;

        web->tls_failed = web->refused = false;
        if (follow_redirects(&exchange, err) < 0)
            return -1;
        web->tls_failed = exchange.result == CURLE_SSL_CONNECT_ERROR && !response->elsewhere;
        web->refused = exchange.result == CURLE_COULDNT_CONNECT && !response->elsewhere;
        stalled = response->delivered > before ? 0 : stalled + 1;
        if (((web->tls_failed || web->refused) && request->may_lack_tls) || tries == TRIES_MAX ||
            request->has_fallback || !pause_for_retry(&exchange, stalled))
            return explain(&exchange, err);
    }
}
