#include "vmm/image/fetch/registry.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/image/reference.h"

#define MANIFEST_TYPES                                                                             \
    "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, "        \
    "application/vnd.docker.distribution.manifest.list.v2+json, "                                  \
    "application/vnd.docker.distribution.manifest.v2+json"

#define API_ROOT "/v2/"
#define EXISTS "exists/"

/* One file, on its way from one host. */
struct download {
    const struct registry *registry;
    const struct registry_host *host;
    struct endpoint_state *state;
    const char *file;
    int sink;     /* -1 to ask only whether it exists */
    bool is_last; /* no other host is left to try */
    struct web_response *response;
};

int registry_open(struct registry *registry, struct error *err)
{
    if (hosts_find(&registry->hosts, registry->name, err) < 0)
        return -1;
    for (size_t i = 0; i < registry->hosts.count; i++) {
        const struct registry_host *host = &registry->hosts.items[i];
        struct endpoint_state *state = &registry->states[i];

        snprintf(state->login.host, sizeof(state->login.host), "%s", host->name);
        snprintf(state->login.repository, sizeof(state->login.repository), "%s",
                 registry->repository);
        state->web = (struct web){.registry = image_registry_endpoint(host->name),
                                  .plain_http = registry->plain_http,
                                  .has_no_tls = host->root && strncmp(host->root, "https", 5) != 0,
                                  .local = image_registry_is_loopback(host->name),
                                  .is_restricted = registry->is_restricted,
                                  .ca = &host->ca};
        if (web_open(&state->web, err) < 0)
            return -1;
    }
    return 0;
}

void registry_close(struct registry *registry)
{
    for (size_t i = 0; i < registry->hosts.count; i++) {
        web_close(&registry->states[i].web);
        login_free(&registry->states[i].login);
        login_free(&registry->states[i].delegate);
    }
    hosts_free(&registry->hosts);
}

/* A mirror of many registries learns from "ns" which one is meant. */
static char *format_url(const struct download *download)
{
    const struct registry *registry = download->registry;
    const struct registry_host *host = download->host;
    const bool is_mirror = strcmp(host->name, registry->name) != 0;
    SCOPED_FREE char *usual = text_format("%s://%s/v2", download->state->plain ? "http" : "https",
                                          image_registry_endpoint(host->name));

    return text_format("%s/%s/%s%s%s", host->root ? host->root : usual, registry->repository,
                       download->file, is_mirror ? "?ns=" : "", is_mirror ? registry->name : "");
}

/* Tries TLS first, even where plain HTTP is allowed. */
static int request_file(const struct download *download, struct error *err)
{
    struct endpoint_state *state = download->state;
    struct web *web = &state->web;
    const bool may_lack_tls = !download->host->root && !state->answered && !state->plain &&
                              (web->local || web->plain_http);
    SCOPED_FREE char *url = format_url(download);
    const struct web_request request = {
        .url = url,
        .accept = strncmp(download->file, "blobs/", 6) == 0 ? NULL : MANIFEST_TYPES,
        .authorization = state->login.authorization.data,
        .delegate = &state->delegate_origin,
        .delegate_authorization = state->delegate.authorization.data,
        .sink = download->sink,
        .is_head = download->sink < 0,
        .may_lack_tls = may_lack_tls,
        .has_fallback = !download->is_last,
    };

    if (web_fetch(web, &request, download->response, err) == 0) {
        state->answered = true;
        return 0;
    }
    /* A refused connection also falls back, since by default plain HTTP uses another port than
     * TLS. */
    if (!may_lack_tls || !(web->tls_failed || web->refused))
        return -1;
    state->plain = true;
    return request_file(download, err);
}

/* The login for the registry that a redirect has led to. NULL if the address is not that of a file
 * in a registry: a storage service's 401 is final. */
static struct login *find_delegate(struct endpoint_state *state,
                                   const struct web_response *response)
{
    const struct web_origin *origin = &response->origin;
    const char *path = response->path + strlen(API_ROOT);
    struct login *login = &state->delegate;
    struct login wanted = {0};

    if (strncmp(response->path, API_ROOT, strlen(API_ROOT)) != 0)
        return NULL;
    const char *last = strrchr(path, '/');
    const char *end = last ? memrchr(path, '/', (size_t)(last - path)) : NULL;
    if (!end || (strncmp(end, "/blobs/", 7) != 0 && strncmp(end, "/manifests/", 11) != 0) ||
        strspn(path, "abcdefghijklmnopqrstuvwxyz0123456789._-/") < (size_t)(end - path))
        return NULL;
    hosts_name(origin->host, strlen(origin->host), origin->tls, wanted.host);
    snprintf(wanted.repository, sizeof(wanted.repository), "%.*s", (int)(end - path), path);
    /* Without TLS, whoever is on the network could forge both the redirect and the challenge. */
    wanted.is_anonymous =
        state->web.is_restricted || !(origin->tls || image_registry_is_loopback(origin->host));
    if (!web_origin_equal(origin, &state->delegate_origin) ||
        strcmp(wanted.repository, login->repository) != 0) {
        login_free(login);
        *login = wanted;
        state->delegate_origin = *origin;
    }
    return login;
}

/* Each host gets one login for each try at a file, since a token can expire between two tries. */
static int fetch_from(const struct download *download, struct error *err)
{
    struct endpoint_state *state = download->state;
    struct web_response *response = download->response;
    uint64_t at_login[] = {UINT64_MAX, UINT64_MAX};

    for (;;) {
        if (request_file(download, err) < 0) {
            state->is_down = !download->is_last;
            return -1;
        }
        if (response->status == 200 || response->status == 206)
            return 0;
        if (response->status != 401 || at_login[response->elsewhere] == response->delivered)
            break;
        at_login[response->elsewhere] = response->delivered;
        struct login *login = response->elsewhere ? find_delegate(state, response) : &state->login;
        const int offered = login ? login_answer(login, &state->web, &response->challenge, err) : 0;
        if (offered < 0)
            return -1;
        if (offered == 0)
            break;
    }
    return login_refusal(&state->login, response, err);
}

static bool serves(const struct registry *registry, size_t index, bool is_tag)
{
    const struct registry_host *host = &registry->hosts.items[index];

    return !registry->states[index].is_down && (is_tag ? host->resolves : host->pulls);
}

/* The next host carries on where one has stopped, but for a tag, which may mean something else
 * there. The last host's error is the one that is reported. */
static int fetch_from_any(struct registry *registry, const char *file, int sink,
                          struct web_response *response, struct error *err)
{
    const bool is_tag = !image_digest_hex(basename(file));
    size_t end = registry->hosts.count;

    while (end > 0 && !serves(registry, end - 1, is_tag))
        end--;
    error_set(err, ERROR_REGISTRY_ERROR, "no host in the hosts.toml of %s can '%s'", registry->name,
              is_tag ? "resolve" : "pull");
    for (size_t i = 0; i < end && !(is_tag && response->delivered); i++) {
        const struct download download = {
            registry, &registry->hosts.items[i], &registry->states[i], file, sink, i + 1 == end,
            response};

        if (serves(registry, i, is_tag) && fetch_from(&download, err) == 0)
            return 0;
    }
    return -1;
}

/* For a file requested by digest, a mismatch is only recorded here, since the converter reports it
 * with the file's name. A manifest requested by tag can be checked only against the
 * Docker-Content-Digest header. */
static int check_digest(struct registry *registry, const char *file, struct web_response *response,
                        struct error *err)
{
    const char *asked = image_digest_hex(basename(file));
    const char *promised = image_digest_hex(response->digest);
    struct sha256_digest found = sha256_end(&response->hash);

    if (asked)
        registry->unverified |= response->abandoned || strcmp(asked, found.hex) != 0;
    if (asked || !promised || response->abandoned || strcmp(promised, found.hex) == 0)
        return 0;
    return fail(err, ERROR_BAD_IMAGE, "the manifest is corrupt: it does not have its digest, %s",
                response->digest);
}

/* Any doubt counts as "no". The blob is then fetched, and that reports the cause. */
static void report_existence(struct registry *registry, const char *digest, int sink)
{
    SCOPED(web_response_free) struct web_response response = {0};
    SCOPED_FREE char *file = text_format("blobs/%s", digest);
    struct error ignored;

    if (fetch_from_any(registry, file, -1, &response, &ignored) == 0)
        (void)!fd_write_all(sink, "1", 1);
}

int registry_fetch(struct registry *registry, const char *file, int sink, struct error *err)
{
    SCOPED(web_response_free) struct web_response response = {0};

    if (!strncmp(file, EXISTS, strlen(EXISTS))) {
        report_existence(registry, file + strlen(EXISTS), sink);
        return 0;
    }
    sha256_begin(&response.hash);
    if (fetch_from_any(registry, file, sink, &response, err) == 0)
        return check_digest(registry, file, &response, err);
    return strncmp(file, "blobs/", 6) == 0 ? fail_within(err, "%s", file) : -1;
}
