#include "vmm/image/fetch/login.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/base64.h"
#include "vmm/base/memory.h"
#include "vmm/image/fetch/credential_process.h"
#include "vmm/image/protocol.h"

void login_free(struct login *login)
{
    credentials_free(&login->credentials);
    buffer_free(&login->authorization);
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

int login_refusal(const struct login *login, const struct web_response *response, struct error *err)
{
    const char *name = login->host;
    char summary[256];

    summarise_response(response, summary, sizeof(summary));
    if (response->elsewhere)
        return fail(err, ERROR_REGISTRY_ERROR, "the host to which %s redirects answered %s", name,
                    summary);
    if (response->status == 404)
        return fail(err, ERROR_IMAGE_NOT_FOUND, "%s does not have it (%s)", name, summary);
    if (response->status != 401 && response->status != 403)
        return fail(err, ERROR_REGISTRY_ERROR, "%s answered %s", name, summary);
    if (login->lookup_fault.code)
        return fail(err, ERROR_REGISTRY_DENIED, "%s needs credentials (%s): %s", name, summary,
                    login->lookup_fault.message);
    if (credentials_are_set(&login->credentials))
        return fail(err, ERROR_REGISTRY_DENIED,
                    "%s refused the credentials that it was sent, or has no such "
                    "repository (%s)",
                    name, summary);
    return fail(err, ERROR_REGISTRY_DENIED,
                "%s needs credentials, or has no such repository (%s): check the name, or run "
                "'docker login %s'",
                name, summary, name);
}

static void format_basic(struct buffer *header, const struct credentials *credentials)
{
    SCOPED_BUFFER struct buffer pair = {0};
    const char *password = credentials->password ? credentials->password : "";

    buffer_printf(&pair, "%s:%s", credentials->user, password);
    buffer_printf(header, "Basic ");
    base64_append(header, pair.data, pair.size);
}

static int use_token(struct login *login, const char *token, struct error *err)
{
    for (const char *at = token; *at; at++) {
        if ((unsigned char)*at < ' ' || *at == 0x7f)
            return fail(err, ERROR_REGISTRY_ERROR,
                        "the token has characters that no header can hold");
    }
    buffer_printf(&login->authorization, "Bearer %s", token);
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
static void format_fields(struct buffer *fields, const struct login *login, const char *service)
{
    SCOPED_BUFFER struct buffer scope = {0};
    const char *refresh = login->credentials.identity_token;

    buffer_printf(&scope, "repository:%s:pull", login->repository);
    add_field(fields, "service", service);
    add_field(fields, "scope", scope.data);
    if (refresh) {
        add_field(fields, "grant_type", "refresh_token");
        add_field(fields, "client_id", "mayfly");
        add_field(fields, "refresh_token", refresh);
    }
}

static int request_token(const struct login *login, struct web *web,
                         const struct challenge *challenge, struct web_response *response,
                         struct error *err)
{
    const struct credentials *credentials = &login->credentials;
    SCOPED_BUFFER struct buffer fields = {0};
    SCOPED_BUFFER struct buffer url = {0};
    SCOPED_BUFFER struct buffer basic = {0};
    struct web_request request = {.url = challenge->realm, .sink = -1, .token_for = login->host};

    format_fields(&fields, login, challenge->service);
    if (credentials->identity_token) {
        request.form = fields.data;
        return web_fetch(web, &request, response, err);
    }
    buffer_printf(&url, "%s%c%s", challenge->realm, strchr(challenge->realm, '?') ? '&' : '?',
                  fields.data);
    if (credentials->user)
        format_basic(&basic, credentials);
    request.url = url.data;
    request.authorization = basic.data;
    return web_fetch(web, &request, response, err);
}

static int get_token(struct login *login, struct web *web, const struct challenge *challenge,
                     struct error *err)
{
    SCOPED(web_response_free) struct web_response response = {0};

    if (request_token(login, web, challenge, &response, err) < 0 ||
        (response.status != 200 && login_refusal(login, &response, err) < 0))
        return fail_within(err, "cannot get a token");
    SCOPED_JSON json_object *answer =
        json_parse_object(response.body.data, response.body.size, err);
    const char *token = json_get_text(answer, "token");
    if (!token || !*token)
        token = json_get_text(answer, "access_token");
    if (!token || !*token)
        return fail(err, ERROR_REGISTRY_ERROR, "the token service of %s gave no token",
                    login->host);
    return use_token(login, token, err);
}

int login_answer(struct login *login, struct web *web, const struct challenge *challenge,
                 struct error *err)
{
    struct credentials *credentials = &login->credentials;
    struct error fault;

    /* A broken config file does not stop a public pull. It is named if the registry refuses. */
    if (!login->looked_up && !login->is_anonymous &&
        credential_process_ask(FETCHER_FD_LOGIN, login->host, login->repository, credentials,
                               &fault) < 0)
        login->lookup_fault = fault;
    login->looked_up = true;

    buffer_free(&login->authorization);
    if (challenge->bearer && credentials->registry_token)
        return use_token(login, credentials->registry_token, err);
    if (challenge->bearer && *challenge->realm)
        return get_token(login, web, challenge, err);
    if (challenge->basic && credentials->user) {
        format_basic(&login->authorization, credentials);
        return 1;
    }
    return 0;
}
