/* Host names (RFC 1123), IP addresses, mailboxes (RFC 5321) and URIs (RFC 3986, 3987). */
#include <arpa/inet.h>
#include <string.h>

#include "vmm/policy/schema/formats.h"

#define LABEL_MAX 63
#define HOSTNAME_MAX 253
#define LOCAL_PART_MAX 64
#define MAILBOX_MAX 254

#define ATOM FORMAT_ALPHANUMERIC "!#$%&'*+-/=?^_`{|}~"
/* RFC 3986's unreserved and sub-delims. */
#define URI_NAME FORMAT_ALPHANUMERIC "-._~!$&'()*+,;="
#define URI_PATH URI_NAME ":@/"

static bool is_address(int family, const char *text, size_t size)
{
    char copy[INET6_ADDRSTRLEN] = "";
    struct in6_addr address;

    if (size >= sizeof(copy))
        return false;
    memcpy(copy, text, size);
    return inet_pton(family, copy, &address) == 1;
}

bool format_is_ipv4(const char *text)
{
    return is_address(AF_INET, text, strlen(text));
}

bool format_is_ipv6(const char *text)
{
    return is_address(AF_INET6, text, strlen(text));
}

/* It may end in a dot, as a fully qualified name does. */
bool format_is_hostname(const char *text)
{
    const char *at = text;

    do {
        const size_t length = strspn(at, FORMAT_ALPHANUMERIC "-");
        if (length == 0 || length > LABEL_MAX || *at == '-' || at[length - 1] == '-' ||
            at + length - text > HOSTNAME_MAX)
            return false;
        at += length;
    } while (*at == '.' && *++at);
    return !*at;
}

static bool is_mail_domain(const char *text)
{
    static const char ipv6[] = "[IPv6:";
    const size_t length = strlen(text);

    if (*text != '[')
        return format_is_hostname(text) && text[length - 1] != '.';
    if (text[length - 1] != ']')
        return false;
    if (!strncasecmp(text, ipv6, strlen(ipv6)))
        return is_address(AF_INET6, text + strlen(ipv6), length - strlen(ipv6) - 1);
    return is_address(AF_INET, text + 1, length - 2);
}

/* A quoted local part is refused: it could hold a sentence, and hardly any real address has one. */
bool format_is_email(const char *text)
{
    const char *at = text;

    for (;; at++) {
        const size_t length = strspn(at, ATOM);
        if (length == 0)
            return false;
        at += length;
        if (*at != '.')
            break;
    }
    return *at == '@' && at - text <= LOCAL_PART_MAX && strlen(text) <= MAILBOX_MAX &&
           is_mail_domain(at + 1);
}

/* Returns the end of a run of `allowed` and of %XX, and in an IRI of characters beyond ASCII. */
static const char *skip(const char *at, const char *allowed, bool is_iri)
{
    for (;;) {
        const unsigned char byte = (unsigned char)*at;
        const bool is_c1_control = byte == 0xc2 && (unsigned char)at[1] < 0xa0;

        if (byte == '%' && at[1] && strchr(FORMAT_HEX, at[1]) && at[2] && strchr(FORMAT_HEX, at[2]))
            at += 3;
        else if (byte < 0x80 ? byte && strchr(allowed, byte) : is_iri && !is_c1_control)
            at++;
        else
            return at;
    }
}

/* [USER@]HOST[:PORT]. Returns its end, or NULL. */
static const char *skip_authority(const char *at, bool is_iri)
{
    const char *user_end = skip(at, URI_NAME ":", is_iri);

    if (*user_end == '@')
        at = user_end + 1;
    if (*at == '[') {
        const char *end = strchr(at, ']');
        if (!end || !is_address(AF_INET6, at + 1, (size_t)(end - at - 1)))
            return NULL;
        at = end + 1;
    } else {
        at = skip(at, URI_NAME, is_iri);
    }
    if (*at == ':')
        at += 1 + strspn(at + 1, FORMAT_DIGITS);
    return !*at || strchr("/?#", *at) ? at : NULL;
}

static bool is_reference(const char *at, bool needs_scheme, bool is_iri)
{
    const size_t scheme = strspn(at, FORMAT_ALPHANUMERIC "+-.");

    if (strspn(at, FORMAT_LETTERS) > 0 && at[scheme] == ':')
        at += scheme + 1;
    else if (needs_scheme || at[strcspn(at, ":/?#")] == ':')
        return false;
    if (!strncmp(at, "//", 2) && !(at = skip_authority(at + 2, is_iri)))
        return false;
    at = skip(at, URI_PATH "?", is_iri);
    if (*at == '#')
        at = skip(at + 1, URI_PATH "?", is_iri);
    return !*at;
}

bool format_is_uri(const char *text)
{
    return is_reference(text, true, false);
}

bool format_is_uri_reference(const char *text)
{
    return is_reference(text, false, false);
}

bool format_is_iri(const char *text)
{
    return is_reference(text, true, true);
}

bool format_is_iri_reference(const char *text)
{
    return is_reference(text, false, true);
}
