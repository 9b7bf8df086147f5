#include "vmm/server/origin.h"

#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/server/front.h"

#define HOST_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_:[]"

char *origin_of(const struct exchange *x)
{
    const char *scheme = exchange_header(x, "X-Forwarded-Proto");
    const char *host = exchange_header(x, "X-Forwarded-Host") ?: exchange_header(x, "Host");
    const size_t length = host ? strspn(host, HOST_CHARACTERS) : 0;
    const bool is_secure =
        scheme ? !strncasecmp(scheme, "https", strlen("https")) : service.has_tls;

    if (length == 0 || length > UINT8_MAX)
        return text_copy("");
    return text_format("%s://%.*s", is_secure ? "https" : "http", (int)length, host);
}
