#include "vmm/server/api/native/webhook_post.h"

#include <curl/curl.h>
#include <ifaddrs.h>
#include <inttypes.h>
#include <openssl/hmac.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/base64.h"
#include "vmm/base/calendar.h"
#include "vmm/base/spawner.h"
#include "vmm/base/version.h"
#include "vmm/egress/address.h"
#include "vmm/policy/webhook_key.h"
#include "vmm/server/api/native/webhook.h"

#define URL_MAX 2048
#define CA_FILE_MAX (4 * MIB)
#define ATTEMPT_SECONDS 20L

static void url_close(CURLU **url)
{
    curl_url_cleanup(*url);
}

static void text_close(char **text)
{
    curl_free(*text);
}

int webhook_parse(const char *text, const struct policy *policy, struct endpoint *endpoint,
                  struct error *err)
{
    const bool is_plain = !strncasecmp(text, "http://", strlen("http://"));
    SCOPED(url_close) CURLU *url = curl_url();
    SCOPED(text_close) char *host = NULL;
    SCOPED(text_close) char *port = NULL;

    if (!url || strlen(text) > URL_MAX ||
        (!is_plain && strncasecmp(text, "https://", strlen("https://")) != 0) ||
        curl_url_set(url, CURLUPART_URL, text, CURLU_DISALLOW_USER) ||
        curl_url_get(url, CURLUPART_HOST, &host, 0) ||
        curl_url_get(url, CURLUPART_PORT, &port, CURLU_DEFAULT_PORT) ||
        !host_parse(host, strlen(host), endpoint->host) ||
        !(endpoint->port = (uint16_t)strtoul(port, NULL, 10)))
        return fail(err, ERROR_BAD_REQUEST,
                    "it must be an https URL of at most %d bytes, with no user", URL_MAX);
    const struct webhook_rule *rule = policy_find_webhook(policy, endpoint, NULL);
    if (is_plain && rule && !rule->address)
        return fail(err, ERROR_BAD_REQUEST,
                    "http is only for a host whose address the policy pins");
    return 0;
}

static int sign(const struct webhook_rule *rule, const char *id, int64_t time,
                const struct buffer *body, struct buffer *header, struct error *err)
{
    SCOPED_BUFFER struct buffer key = {0};
    SCOPED_BUFFER struct buffer message = {0};
    unsigned char digest[SHA256_SIZE];

    if (webhook_key_read(rule, &key, err) < 0)
        return -1;
    buffer_printf(&message, "%s.%" PRId64 ".", id, time);
    buffer_append(&message, body->data, body->size);
    buffer_printf(header, "webhook-signature: v1,");
    if (!HMAC(EVP_sha256(), key.data, (int)key.size, (const unsigned char *)message.data,
              message.size, digest, NULL))
        return fail(err, ERROR_HOST_ERROR, "cannot sign the notice");
    base64_append(header, digest, sizeof(digest));
    return 0;
}

struct attempt {
    CURL *curl;
    struct curl_slist *headers;
    struct curl_slist *route;
    struct curl_slist *addresses;
    struct buffer certificates;
    const struct webhook_rule *rule;
    bool refused_address;
};

static void attempt_close(struct attempt *attempt)
{
    curl_easy_cleanup(attempt->curl);
    curl_slist_free_all(attempt->headers);
    curl_slist_free_all(attempt->route);
    curl_slist_free_all(attempt->addresses);
    buffer_free(&attempt->certificates);
}

PRINTF_LIKE(2, 3) static bool add_line(struct curl_slist **list, const char *format, ...)
{
    char line[2 * KIB];
    va_list args;

    va_start(args, format);
    vsnprintf(line, sizeof(line), format, args);
    va_end(args);
    struct curl_slist *longer = curl_slist_append(*list, line);
    *list = longer ? longer : *list;
    return longer;
}

/* Checks the address here, after the name was resolved, so that DNS rebinding cannot replace it. */
static curl_socket_t open_socket(void *context, curlsocktype purpose, struct curl_sockaddr *target)
{
    struct attempt *attempt = context;
    struct ifaddrs *interfaces = NULL;
    const bool allowed =
        attempt->rule->address ||
        (getifaddrs(&interfaces) == 0 && address_is_elsewhere(&target->addr, interfaces));

    (void)purpose;
    freeifaddrs(interfaces);
    attempt->refused_address |= !allowed;
    return allowed ? socket(target->family, target->socktype | SOCK_CLOEXEC, target->protocol)
                   : CURL_SOCKET_BAD;
}

/* Only the status matters, so the first byte of a body ends the transfer. */
static size_t refuse_body(const char *data, size_t size, size_t count, void *context)
{
    (void)data;
    (void)size;
    (void)count;
    (void)context;
    return 0;
}

/* The server is confined, so libcurl can read neither the resolver's files nor a rule's ca_file. */
static int prepare_route(struct attempt *attempt, const struct endpoint *endpoint,
                         struct error *err)
{
    const struct webhook_rule *rule = attempt->rule;
    const char *host = rule->address ? rule->address : endpoint->host;
    const bool is_ipv6 = strchr(host, ':');
    struct spawner_call lookup = SPAWNER_CALL(SPAWNER_RESOLVE, {host});

    if (rule->ca_file &&
        buffer_read_file(&attempt->certificates, rule->ca_file, CA_FILE_MAX, err) < 0)
        return -1;
    if (!is_ipv6 && spawner_call(&lookup, err) < 0)
        return -1;
    if (!add_line(&attempt->route, is_ipv6 ? "::[%s]:" : "::%s:", host) ||
        (!is_ipv6 &&
         !add_line(&attempt->addresses, "%s:%u:%s", host, endpoint->port, lookup.reply.text)))
        return fail(err, ERROR_HOST_ERROR, "cannot set up the request");
    return 0;
}

static bool configure(struct attempt *attempt, const char *url, const struct buffer *body)
{
    const struct webhook_rule *rule = attempt->rule;
    CURL *curl = attempt->curl;
    struct curl_blob trusted = {attempt->certificates.data, attempt->certificates.size,
                                CURL_BLOB_NOCOPY};

    if (rule->ca_file && (curl_easy_setopt(curl, CURLOPT_CAINFO_BLOB, &trusted) ||
                          curl_easy_setopt(curl, CURLOPT_CAINFO, NULL) ||
                          curl_easy_setopt(curl, CURLOPT_CAPATH, NULL)))
        return false;
    return !(curl_easy_setopt(curl, CURLOPT_URL, url) ||
             curl_easy_setopt(curl, CURLOPT_PROXY, "") ||
             curl_easy_setopt(curl, CURLOPT_CONNECT_TO, attempt->route) ||
             curl_easy_setopt(curl, CURLOPT_RESOLVE, attempt->addresses) ||
             curl_easy_setopt(curl, CURLOPT_OPENSOCKETFUNCTION, open_socket) ||
             curl_easy_setopt(curl, CURLOPT_OPENSOCKETDATA, attempt) ||
             curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L) ||
             curl_easy_setopt(curl, CURLOPT_TIMEOUT, ATTEMPT_SECONDS) ||
             curl_easy_setopt(curl, CURLOPT_USERAGENT, "mayfly/" MAYFLY_VERSION) ||
             curl_easy_setopt(curl, CURLOPT_HTTPHEADER, attempt->headers) ||
             curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)body->size) ||
             curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body->data) ||
             curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, refuse_body));
}

int webhook_post(const struct policy *policy, const char *url, const char *id,
                 const struct buffer *body, struct error *err)
{
    SCOPED(attempt_close) struct attempt attempt = {0};
    SCOPED_BUFFER struct buffer signature = {0};
    const int64_t time = calendar_now() / SECOND;
    struct endpoint endpoint;
    long status = 0;

    if (webhook_parse(url, policy, &endpoint, err) < 0 ||
        !(attempt.rule = policy_find_webhook(policy, &endpoint, NULL)))
        return fail(err, ERROR_DENIED, "the key's policy does not allow this webhook");
    if (sign(attempt.rule, id, time, body, &signature, err) < 0)
        return -1;
    if (prepare_route(&attempt, &endpoint, err) < 0) {
        err->code = ERROR_WEBHOOK_FAILED;
        return fail_within(err, "%s", endpoint.host);
    }
    if (!(attempt.curl = curl_easy_init()) || !add_line(&attempt.headers, "Expect:") ||
        !add_line(&attempt.headers, "Content-Type: application/json") ||
        !add_line(&attempt.headers, "webhook-id: %s", id) ||
        !add_line(&attempt.headers, "webhook-timestamp: %" PRId64, time) ||
        !add_line(&attempt.headers, "%s", signature.data) || !configure(&attempt, url, body))
        return fail(err, ERROR_HOST_ERROR, "cannot set up the request");

    const CURLcode outcome = curl_easy_perform(attempt.curl);
    curl_easy_getinfo(attempt.curl, CURLINFO_RESPONSE_CODE, &status);
    if (status / 100 == 2)
        return 0;
    if (outcome == CURLE_COULDNT_CONNECT && attempt.refused_address)
        return fail(err, ERROR_DENIED, "%s has a private address, which its rule must pin",
                    endpoint.host);
    if (status)
        return fail(err, ERROR_WEBHOOK_FAILED, "%s answered %ld", endpoint.host, status);
    return fail(err, ERROR_WEBHOOK_FAILED, "%s: %s", endpoint.host, curl_easy_strerror(outcome));
}
