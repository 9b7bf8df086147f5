/* Answers a registry's challenge, with a password or with a token from the service that it names.
 */
#include <string.h>

#include "vmm/base/base64.h"
#include "vmm/base/memory.h"
#include "vmm/image/fetch/credential_process.h"
#include "vmm/image/fetch/registry.h"
#include "vmm/image/protocol.h"

static void format_basic(struct buffer *header, const struct credentials *credentials)
{
    SCOPED_BUFFER struct buffer pair = {0};
    const char *password = credentials->password ? credentials->password : "";

    buffer_printf(&pair, "%s:%s", credentials->user, password);
    buffer_printf(header, "Basic ");
    base64_append(header, pair.data, pair.size);
}

static int use_token(struct registry *registry, const char *token, struct error *err)
{
    for (const char *at = token; *at; at++) {
        if ((unsigned char)*at < ' ' || *at == 0x7f)
            return fail(err, ERROR_REGISTRY_ERROR,
                        "the token has characters that no header can hold");
    }
    buffer_printf(&registry->authorization, "Bearer %s", token);
    return 1;
}

static void add_field(struct buffer *fields, const char *name, const char *value)
{
    char *escaped = curl_easy_escape(NULL, value, 0);

    memory_require(escaped);
    if (*value)
        buffer_printf(fields, "%s%s=%s", fields->size ? "&" : "", name, escaped);
    curl_free(escaped);
}

/* Always asks only for pull access to this one repository, whatever scope the challenge names. */
static void format_fields(struct buffer *fields, const struct registry *registry,
                          const char *service)
{
    SCOPED_BUFFER struct buffer scope = {0};
    const char *refresh = registry->credentials.identity_token;

    buffer_printf(&scope, "repository:%s:pull", registry->repository);
    add_field(fields, "service", service);
    add_field(fields, "scope", scope.data);
    if (refresh) {
        add_field(fields, "grant_type", "refresh_token");
        add_field(fields, "client_id", "mayfly");
        add_field(fields, "refresh_token", refresh);
    }
}

static int request_token(struct registry *registry, const struct challenge *challenge,
                         struct web_response *response, struct error *err)
{
    const struct credentials *credentials = &registry->credentials;
    SCOPED_BUFFER struct buffer fields = {0};
    SCOPED_BUFFER struct buffer url = {0};
    SCOPED_BUFFER struct buffer basic = {0};
    struct web_request request = {.url = challenge->realm, .sink = -1, .for_token = true};

    format_fields(&fields, registry, challenge->service);
    if (credentials->identity_token) {
        request.form = fields.data;
        return web_fetch(&registry->web, &request, response, err);
    }
    buffer_printf(&url, "%s%c%s", challenge->realm, strchr(challenge->realm, '?') ? '&' : '?',
                  fields.data);
    if (credentials->user)
        format_basic(&basic, credentials);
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
    if (!registry->looked_up && credential_process_ask(FETCHER_FD_LOGIN, credentials, &fault) < 0)
        registry->lookup_fault = fault;
    registry->looked_up = true;

    buffer_free(&registry->authorization);
    if (challenge->bearer && credentials->registry_token)
        return use_token(registry, credentials->registry_token, err);
    if (challenge->bearer && *challenge->realm)
        return get_token(registry, challenge, err);
    if (challenge->basic && credentials->user) {
        format_basic(&registry->authorization, credentials);
        return 1;
    }
    return 0;
}
