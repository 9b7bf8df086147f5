/* Answers a registry's challenge, with a password or with a token from the service that it names.
 */
#include <string.h>

#include "vmm/base/base64.h"
#include "vmm/base/memory.h"
#include "vmm/image/fetch/registry.h"

static int format_basic(struct buffer *header, const struct credentials *credentials,
                        struct error *err)
{
    SCOPED_BUFFER struct buffer pair = {0};
    const char *password = credentials->password ? credentials->password : "";

    if (buffer_printf(&pair, err, "%s:%s", credentials->user, password) < 0 ||
        buffer_printf(header, err, "Basic ") < 0)
        return -1;
    return base64_append(header, pair.data, pair.size, err);
}

static int use_token(struct registry *registry, const char *token, struct error *err)
{
    for (const char *at = token; *at; at++) {
        if ((unsigned char)*at < ' ' || *at == 0x7f)
            return fail(err, ERROR_REGISTRY_ERROR,
                        "the token has characters that no header can hold");
    }
    return buffer_printf(&registry->authorization, err, "Bearer %s", token) < 0 ? -1 : 1;
}

static int add_field(struct buffer *fields, const char *name, const char *value, struct error *err)
{
    char *escaped = curl_easy_escape(NULL, value, 0);
    int status = 0;

    memory_require(escaped);
    if (*value)
        status = buffer_printf(fields, err, "%s%s=%s", fields->size ? "&" : "", name, escaped);
    curl_free(escaped);
    return status;
}

/* Always asks only for pull access to this one repository, whatever scope the challenge names. */
static int format_fields(struct buffer *fields, const struct registry *registry,
                         const char *service, struct error *err)
{
    SCOPED_BUFFER struct buffer scope = {0};
    const char *refresh = registry->credentials.identity_token;

    if (buffer_printf(&scope, err, "repository:%s:pull", registry->repository) < 0 ||
        add_field(fields, "service", service, err) < 0 ||
        add_field(fields, "scope", scope.data, err) < 0)
        return -1;
    if (refresh && (add_field(fields, "grant_type", "refresh_token", err) < 0 ||
                    add_field(fields, "client_id", "mayfly", err) < 0 ||
                    add_field(fields, "refresh_token", refresh, err) < 0))
        return -1;
    return 0;
}

static int request_token(struct registry *registry, const struct challenge *challenge,
                         struct web_response *response, struct error *err)
{
    const struct credentials *credentials = &registry->credentials;
    SCOPED_BUFFER struct buffer fields = {0};
    SCOPED_BUFFER struct buffer url = {0};
    SCOPED_BUFFER struct buffer basic = {0};
    struct web_request request = {.url = challenge->realm, .sink = -1, .for_token = true};

    if (format_fields(&fields, registry, challenge->service, err) < 0)
        return -1;
    if (credentials->identity_token) {
        request.form = fields.data;
        return web_fetch(&registry->web, &request, response, err);
    }
    if (buffer_printf(&url, err, "%s%c%s", challenge->realm,
                      strchr(challenge->realm, '?') ? '&' : '?', fields.data) < 0 ||
        (credentials->user && format_basic(&basic, credentials, err) < 0))
        return -1;
    request.url = url.data;
    request.authorization = basic.data;
    return web_fetch(&registry->web, &request, response, err);
}

static int get_token(struct registry *registry, const struct challenge *challenge,
                     struct error *err)
{
    SCOPED(web_response_free) struct web_response response = {0};

    if (request_token(registry, challenge, &response, err) < 0 ||
        (response.status != 200 && registry_refusal(registry, &response, err) < 0))
        return fail_within(err, "cannot get a token");
    SCOPED_JSON json_object *answer =
        json_parse_object(response.body.data, response.body.size, err);
    const char *token = json_get_text(answer, "token");
    if (!token || !*token)
        token = json_get_text(answer, "access_token");
    if (!token || !*token)
        return fail(err, ERROR_REGISTRY_ERROR, "the token service of %s gave no token",
                    registry->name);
    return use_token(registry, token, err);
}

int registry_log_in(struct registry *registry, const struct challenge *challenge, struct error *err)
{
    struct credentials *credentials = &registry->credentials;
    struct error fault;

    /* A broken config file does not stop a public pull. It is named if the registry refuses. */
    if (!registry->looked_up &&
        credentials_find(credentials, registry->name, registry->repository, &fault) < 0)
        registry->lookup_fault = fault;
    registry->looked_up = true;

    buffer_free(&registry->authorization);
    if (challenge->bearer && credentials->registry_token)
        return use_token(registry, credentials->registry_token, err);
    if (challenge->bearer && *challenge->realm)
        return get_token(registry, challenge, err);
    if (challenge->basic && credentials->user)
        return format_basic(&registry->authorization, credentials, err) < 0 ? -1 : 1;
    return 0;
}
