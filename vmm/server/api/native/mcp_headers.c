#include "vmm/server/api/native/mcp_headers.h"

#include <string.h>

#include "vmm/base/base64.h"
#include "vmm/egress/proxy/http.h"

static bool is_loopback(const char *origin)
{
    static const char *const hosts[] = {"localhost", "127.0.0.1", "[::1]"};
    const char *host = strstr(origin, "://");

    for (size_t i = 0; host && i < ARRAY_LEN(hosts); i++) {
        if (strncasecmp(host + strlen("://"), hosts[i], strlen(hosts[i])) != 0)
            continue;
        const char *port = host + strlen("://") + strlen(hosts[i]);
        return !*port || (*port == ':' && !port[1 + strspn(port + 1, "0123456789")]);
    }
    return false;
}

/* It is not compared with Host: a page that has rebound its name to this server sets both. */
int mcp_headers_check_origin(const struct exchange *x, struct error *err)
{
    const char *origin = exchange_header(x, "Origin");

    if (!origin || is_loopback(origin))
        return 0;
    return fail(err, ERROR_FORBIDDEN,
                "a web page may use MCP only if its Origin is localhost, 127.0.0.1 or [::1]");
}

bool mcp_headers_accept(const struct exchange *x, const char *type)
{
    const char *accepted = exchange_header(x, "Accept");

    return accepted && strcasestr(accepted, type);
}

/* A proxy might read another copy of a header that is there twice. */
static bool says(const struct exchange *x, const char *header, const char *value)
{
    const char *given = exchange_header(x, header);
    SCOPED_BUFFER struct buffer coded = {0};
    size_t count = 0;

    for (const char *name = NULL; (name = http_next(exchange_fields(x), name));)
        count += !strcasecmp(name, header);
    if (count != 1 || !value)
        return false;
    buffer_printf(&coded, "=?base64?");
    base64_append(&coded, value, strlen(value));
    buffer_printf(&coded, "?=");
    return !strcmp(given, value) || !strcmp(given, coded.data);
}

const char *mcp_headers_mismatch(const struct exchange *x, json_object *message,
                                 const char *version)
{
    const char *method = json_get_text(message, "method");
    const char *tool = json_get_text(json_get(message, "params", json_type_object), "name");

    if (!says(x, MCP_VERSION_HEADER, version))
        return MCP_VERSION_HEADER;
    if (!says(x, "Mcp-Method", method))
        return "Mcp-Method";
    return !strcmp(method, "tools/call") && tool && !says(x, "Mcp-Name", tool) ? "Mcp-Name" : NULL;
}
