/* A request for a guest's port, and the guest's response. The guest gets one well-formed head with
 * no token in it, and sets no cookie beyond its own host. The target is tried as a -p too. */
#include <ctype.h>

#include "tests/fuzz/fuzz.h"
#include "vmm/base/memory.h"
#include "vmm/policy/ports.h"
#include "vmm/server/exchange_state.h"
#include "vmm/server/ports/heads.h"

#define ID "0123456789abcdef0123456789abcdef"

static const struct port_tokens tokens = {"ACCESS", "TRAFFIC", .own.hex = "OWNTOKEN"};
static struct error err;

static char *take_string(struct input *input)
{
    const struct input text = take_text(input);

    return text_copy_n(text.size ? (const char *)text.data : "", text.size);
}

static void take_headers(struct exchange *x, struct input *input)
{
    for (unsigned count = take8(input) % 16; count > 0; count--) {
        SCOPED_FREE char *name = take_string(input);
        SCOPED_FREE char *value = take_string(input);

        http_add(&x->fields, name, value);
        for (char *at = name; *at; at++)
            *at = (char)tolower((unsigned char)*at);
        if (!json_get_text(x->headers, name))
            json_set_text(x->headers, name, value);
    }
}

static void check_head(struct fifo *head)
{
    SCOPED_HTTP struct http_message sent;

    http_begin(&sent, HTTP_REQUEST);
    /* The parser is stricter about targets than a guest's server need be. */
    if (http_feed(&sent, head, false, &err) < 0) {
        require(HTTP_PARSER_ERRNO(&sent.parser) == HPE_INVALID_URL ||
                HTTP_PARSER_ERRNO(&sent.parser) == HPE_HEADER_OVERFLOW);
        return;
    }
    require(sent.has_head && fifo_size(head) == 0 && fifo_size(&sent.body) == 0);
    require(http_count(&sent, "Host") == 1 && !http_field(&sent, "X-Access-Token"));
    require(!strstr(sent.line.data, tokens.traffic));
    for (const char *name = NULL; (name = http_next(&sent.fields, name));)
        require(!strstr(http_value(name), tokens.traffic) &&
                !strstr(http_value(name), tokens.own.hex));
}

static bool check_response(struct exchange *x, const struct port_target *target, struct input text)
{
    SCOPED_HTTP struct http_message response;
    SCOPED(fifo_free) struct fifo in = {0};

    http_begin(&response, HTTP_RESPONSE);
    fifo_append(&in, text.data, text.size);
    if (http_feed(&response, &in, true, &err) < 0 ||
        (heads_have_credential(x, &tokens) && heads_check_redirect(target, &response, &err) < 0) ||
        heads_pass_response(x, target, &response, &err) < 0)
        return false;
    for (const char *name = NULL; (name = http_next(&x->passed_fields, name));) {
        require(!strpbrk(http_value(name), "\r\n") && strcasecmp(name, "Content-Length") != 0);
        require(strcasecmp(name, "Set-Cookie") != 0 ||
                (*target->host && !strcasestr(http_value(name), ";domain") &&
                 !strcasestr(http_value(name), "; domain")));
    }
    return true;
}

static bool relay(struct exchange *x, struct input *input)
{
    SCOPED(fifo_free) struct fifo head = {0};
    struct port_target target;
    struct publish publish;

    x->target = take_string(input);
    require(publish_parse(x->target, &publish, &err) < 0 || publish.guest_port > 0);
    take_headers(x, input);
    if (port_target_read(x, &target, &err) <= 0 ||
        port_access_check(x, &target, &tokens, &err) < 0 ||
        heads_write_request(x, &target, &tokens, NULL, &head, &err) < 0)
        return false;
    check_head(&head);
    return check_response(x, &target, *input);
}

bool fuzz_one(struct input *input)
{
    SCOPED_FREE char *method = take_string(input);
    struct exchange *x = exchange_new(method, "/");
    const bool accepted = relay(x, input);

    exchange_release(x);
    return accepted;
}

void fuzz_seed(void)
{
    static const char by_host[] =
        "GET\0/a?mayfly_token=TRAFFIC&b\0\3Host\0003000-" ID ".localhost\0"
        "Cookie\0a=1; mayfly_token=OWNTOKEN\0Upgrade\0websocket\0"
        "HTTP/1.1 200 OK\r\nSet-Cookie: a=1; Domain=x\r\nContent-Length: 1\r\n\r\nx";
    static const char by_header[] =
        "POST\0/\0\4E2b-Sandbox-Id\0" ID "\0E2b-Sandbox-Port\00080\0X-Access-Token\0ACCESS\0"
        "Transfer-Encoding\0chunked\0HTTP/1.0 302 X\r\nLocation: /a\r\nSet-Cookie: a=1\r\n\r\n";

    seed_bytes(by_host, sizeof(by_host) - 1);
    seed_end();
    seed_bytes(by_header, sizeof(by_header) - 1);
    seed_end();
}
