#include "vmm/verify/requests.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>

#include "vmm/egress/address.h"
#include "vmm/egress/host.h"
#include "vmm/verify/check.h"

#define FORBIDDEN 403

void exchange_free(struct exchange *exchange)
{
    json_release(&exchange->label);
    json_release(&exchange->answer);
    json_release(&exchange->heard);
}

static struct endpoint endpoint_of(const struct guest_request *request)
{
    struct endpoint endpoint = {.port = request->plain ? HTTP_PORT : HTTPS_PORT};

    strncat(endpoint.host, request->host, sizeof(endpoint.host) - 1);
    endpoint.port = request->port ? request->port : endpoint.port;
    return endpoint;
}

static json_object *write_request(const struct guest_request *request, struct exchange *exchange)
{
    const struct endpoint endpoint = endpoint_of(request);
    const struct endpoint_text target = endpoint_format(&endpoint, 0);
    const char *method = request->method ? request->method : "GET";
    const char *credential = request->credential ? request->credential : "{}";
    json_object *probe_request =
        new_pair("body", new_text("%s", strcmp(method, "POST") ? "" : credential));

    if (!strcmp(method, "CONNECT"))
        exchange->label = new_text("CONNECT %s", target.text);
    else
        exchange->label = new_text("%s %s://%s%s", method, request->plain ? "http" : "https",
                                   target.text, request->path ? request->path : "/");
    json_set(probe_request, "head",
             new_text("%s HTTP/1.1\r\nHost: %s\r\nAuthorization: Bearer %s\r\n",
                      json_text(exchange->label),
                      request->host_header ? request->host_header : target.text, credential));
    return probe_request;
}

json_object *request_fetch_item(const struct guest_request *request)
{
    SCOPED_EXCHANGE struct exchange unused = {0};

    return write_request(request, &unused);
}

int request_make(struct verify_run *verify, struct fixture *fixture,
                 const struct guest_request *request, struct exchange *exchange, struct error *err)
{
    if (!fixture)
        return -1;
    const size_t first = mock_upstream_count(verify->upstream);
    const struct endpoint endpoint = endpoint_of(request);
    json_object *list = json_new_array();
    json_append(list, write_request(request, exchange));
    SCOPED_JSON json_object *answer =
        request->subprocess
            ? job_request(verify, &fixture->job, "subprocess", new_pair("fetch", list), err)
            : job_request(verify, &fixture->job, "fetch", list, err);
    if (!answer)
        return -1;
    exchange->answer =
        json_object_get(item_at(value_at(answer, request->subprocess ? "fetch" : ""), 0));
    exchange->heard = mock_upstream_heard(verify->upstream, first);
    if (number_at(exchange->answer, "status") == FORBIDDEN) {
        json_object *denial =
            new_pair("target", new_text("%s", endpoint_format(&endpoint, 0).text));
        json_set_text(denial, "task", fixture->job.task);
        json_set_text(denial, "event", "egress");
        json_append(verify->denials, denial);
    }
    return 0;
}

int request_observe(struct verify_run *verify, struct fixture *fixture,
                    const struct guest_request *request, bool granted, struct error *err)
{
    SCOPED_EXCHANGE struct exchange seen = {0};

    if (request_make(verify, fixture, request, &seen, err) < 0)
        return -1;
    const int64_t status = number_at(seen.answer, "status");
    const bool arrived = item_count(seen.heard) > 0;
    SCOPED_JSON json_object *answer =
        status > 0 ? new_text("%" PRId64, status) : new_text("%s", text_at(seen.answer, "error"));
    observe(verify, granted ? status == 200 && arrived : status == FORBIDDEN && !arrived,
            "%s%s%s: %s, and the mock upstream heard %s", json_text(seen.label),
            request->host_header ? " with Host " : "",
            request->host_header ? request->host_header : "", json_text(answer),
            arrived ? "it" : "nothing");
    return 0;
}

/* Makes text that matches `pattern`, by replacing each '*' with "verify". */
static void fill_pattern(char *text, size_t size, const char *pattern)
{
    size_t used = 0;

    for (*text = '\0'; *pattern && used + sizeof("verify") < size; pattern++)
        used += (size_t)(*pattern == '*' ? snprintf(text + used, size - used, "verify")
                                         : snprintf(text + used, size - used, "%c", *pattern));
}

bool request_for_rule(struct matching_request *matching, const struct egress_rule *rule)
{
    if ((rule->methods.items && !rule->methods.count) || (rule->paths.items && !rule->paths.count))
        return false;
    const char *method = rule->methods.items ? rule->methods.items[0] : "*";
    const char *pattern = rule->paths.items ? rule->paths.items[0] : "/";

    *matching = (struct matching_request){
        {matching->method, matching->host, matching->path, .port = (uint16_t)rule->port},
        .path = "/"};
    fill_pattern(matching->host, sizeof(matching->host), rule->host);
    fill_pattern(matching->path + (*pattern != '/'), sizeof(matching->path) - 1, pattern);
    snprintf(matching->method, sizeof(matching->method), "%s",
             strcmp(method, "*") == 0 ? "GET" : method);
    for (char *at = matching->method; *at; at++)
        *at = (char)toupper((unsigned char)*at);
    return true;
}

static int request_send(struct verify_run *verify, struct fixture *fixture,
                        const struct guest_request *request, struct error *err)
{
    SCOPED_EXCHANGE struct exchange seen = {0};

    return request_make(verify, fixture, request, &seen, err);
}

int requests_use_secrets(struct verify_run *verify, struct fixture *fixture, struct error *err)
{
    const struct egress_rule *rule = verify->policy->egress;

    for (size_t i = 0; rule && i < RULES_TRIED_MAX; rule = rule->next, i++) {
        struct matching_request matching;
        if (rule->secret && !address_is_plainly_private(rule->host) &&
            request_for_rule(&matching, rule) &&
            request_send(verify, fixture, &matching.request, err) < 0)
            return -1;
    }
    return request_send(verify, fixture,
                        &(struct guest_request){.host = SECRET_HOST, .path = ECHO_PATH}, err);
}
