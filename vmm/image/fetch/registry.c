#include "vmm/image/fetch/registry.h"

#include <stdio.h>
#include <string.h>

#include "vmm/image/reference.h"

#define MANIFEST_TYPES                                                                             \
    "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, "        \
    "application/vnd.docker.distribution.manifest.list.v2+json, "                                  \
    "application/vnd.docker.distribution.manifest.v2+json"

int registry_open(struct registry *registry, struct error *err)
{
    registry->web.registry = registry->name;
    registry->web.local = image_registry_is_loopback(registry->name);
    return web_open(&registry->web, err);
}

void registry_close(struct registry *registry)
{
    web_close(&registry->web);
    credentials_free(&registry->credentials);
    buffer_free(&registry->authorization);
}

/* Formats the HTTP status, and the registry's error message if there is one. */
static void summarise_response(const struct web_response *response, char *text, size_t size)
{
    struct error ignored;
    SCOPED_JSON json_object *body =
        json_parse_object(response->body.data, response->body.size, &ignored);
    json_object *errors = json_get(body, "errors", json_type_array);
    const char *words = errors ? json_get_text(json_object_array_get_idx(errors, 0), "message")
                               : json_get_text(body, "details");

    snprintf(text, size, "HTTP %ld%s%s", response->status, words ? ": " : "", words ? words : "");
}

int registry_refusal(const struct registry *registry, const struct web_response *response,
                     struct error *err)
{
    const struct credentials *have = &registry->credentials;
    const char *name = registry->name;
    char summary[256];

    summarise_response(response, summary, sizeof(summary));
    if (response->elsewhere)
        return fail(err, ERROR_REGISTRY_ERROR, "the host to which %s redirects answered %s", name,
                    summary);
    if (response->status == 404)
        return fail(err, ERROR_IMAGE_NOT_FOUND, "%s does not have it (%s)", name, summary);
    if (response->status != 401 && response->status != 403)
        return fail(err, ERROR_REGISTRY_ERROR, "%s answered %s", name, summary);
    if (registry->lookup_fault.code)
        return fail(err, ERROR_REGISTRY_DENIED, "%s needs credentials (%s): %s", name, summary,
                    registry->lookup_fault.message);
    if (have->user || have->identity_token || have->registry_token)
        return fail(err, ERROR_REGISTRY_DENIED,
                    "%s refused the credentials from Docker's config file, or has no such "
                    "repository (%s)",
                    name, summary);
    return fail(err, ERROR_REGISTRY_DENIED,
                "%s needs credentials, or has no such repository (%s): check the name, or run "
                "'docker login %s'",
                name, summary, name);
}

/* Tries TLS first, even where plain HTTP is allowed. */
static int request_file(struct registry *registry, const char *file, int sink,
                        struct web_response *response, struct error *err)
{
    struct web *web = &registry->web;
    bool may_lack_tls = !registry->answered && !registry->plain && (web->local || web->plain_http);
    char url[2048];
    const struct web_request request = {
        .url = url,
        .accept = strncmp(file, "blobs/", 6) == 0 ? NULL : MANIFEST_TYPES,
        .authorization = registry->authorization.data,
        .sink = sink,
        .may_lack_tls = may_lack_tls,
    };

    snprintf(url, sizeof(url), "%s://%s/v2/%s/%s", registry->plain ? "http" : "https",
             image_registry_endpoint(registry->name), registry->repository, file);
    if (web_fetch(web, &request, response, err) == 0) {
        registry->answered = true;
        return 0;
    }
    /* A refused connection also falls back, since by default plain HTTP uses another port than
     * TLS. */
    if (!may_lack_tls || !(web->tls_failed || web->refused))
        return -1;
    registry->plain = true;
    return request_file(registry, file, sink, response, err);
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

int registry_fetch(struct registry *registry, const char *file, int sink, struct error *err)
{
    SCOPED(web_response_free) struct web_response response = {0};
    uint64_t at_login = UINT64_MAX;
    bool is_blob = strncmp(file, "blobs/", 6) == 0;

    sha256_begin(&response.hash);
    /* A token can expire between two tries at one file. */
    for (;;) {
        if (request_file(registry, file, sink, &response, err) < 0)
            return -1;
        if (response.status == 200 || response.status == 206)
            return check_digest(registry, file, &response, err);
        if (response.status != 401 || response.elsewhere || at_login == response.delivered)
            break;
        at_login = response.delivered;
        int offered = registry_log_in(registry, &response.challenge, err);
        if (offered < 0)
            return -1;
        if (offered == 0)
            break;
    }
    registry_refusal(registry, &response, err);
    return is_blob ? fail_within(err, "%s", file) : -1;
}
