#include "vmm/egress/host.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "vmm/egress/address.h"

#define NAME_LENGTH_MAX 253
#define LABEL_MAX 63
#define DIGITS "0123456789"

static bool is_name(const char *text)
{
    for (;; text++) {
        size_t length = strspn(text, "abcdefghijklmnopqrstuvwxyz-_" DIGITS);
        if (length == 0 || length > LABEL_MAX)
            return false;
        text += length;
        if (*text != '.')
            return !*text;
    }
}

/* Resolvers read "2130706433" and "0x7f.1" as addresses. */
static bool ends_in_number(const char *name)
{
    const char *dot = strrchr(name, '.');
    const char *label = dot ? dot + 1 : name;

    if (!strncmp(label, "0x", 2))
        return !label[2 + strspn(label + 2, DIGITS "abcdef")];
    return !label[strspn(label, DIGITS)];
}

bool host_parse(const char *text, size_t size, char host[HOST_SIZE])
{
    const bool bracketed = size > 2 && text[0] == '[' && text[size - 1] == ']';
    struct in6_addr six;
    struct in_addr four;

    if (bracketed) {
        text++;
        size -= 2;
    } else if (size > 0 && text[size - 1] == '.') {
        size--;
    }
    if (size == 0 || size > NAME_LENGTH_MAX || memchr(text, '\0', size))
        return false;
    for (size_t i = 0; i < size; i++)
        host[i] = (char)tolower((unsigned char)text[i]);
    host[size] = '\0';
    if (bracketed || strchr(host, ':'))
        return inet_pton(AF_INET6, host, &six) == 1 && inet_ntop(AF_INET6, &six, host, HOST_SIZE);
    if (!is_name(host))
        return false;
    return !ends_in_number(host) ||
           (inet_aton(host, &four) && inet_ntop(AF_INET, &four, host, HOST_SIZE));
}

static bool add_wildcard(char host[HOST_SIZE])
{
    struct in6_addr address;

    if (address_parse(host, &address))
        return false;
    memmove(host + 2, host, strlen(host) + 1);
    host[0] = '*';
    host[1] = '.';
    return true;
}

bool host_parse_pattern(const char *text, char pattern[HOST_SIZE])
{
    if (strncmp(text, "*.", 2) != 0)
        return host_parse(text, strlen(text), pattern);
    return host_parse(text + 2, strlen(text + 2), pattern) && add_wildcard(pattern);
}

bool host_covers(const char *pattern, const char *host)
{
    const size_t length = strlen(pattern);

    if (*pattern != '*')
        return !strcmp(pattern, host);
    return strlen(host) >= length && !strcmp(host + strlen(host) - (length - 1), pattern + 1);
}

bool host_is_localhost(const char *host)
{
    return !strcmp(host, "localhost") || !strcmp(host, "127.0.0.1") || !strcmp(host, "::1");
}

bool endpoint_parse(const char *text, size_t size, uint16_t usual, struct endpoint *endpoint)
{
    const char *colon = size > 0 && text[size - 1] != ']' ? memrchr(text, ':', size) : NULL;
    const size_t length = colon ? (size_t)(colon - text) : size;
    unsigned port = 0;

    for (size_t i = length + 1; i < size; i++) {
        if (!isdigit((unsigned char)text[i]) || port > UINT16_MAX)
            return false;
        port = port * 10 + (unsigned)(text[i] - '0');
    }
    if (colon && (port == 0 || port > UINT16_MAX))
        return false;
    endpoint->port = colon ? (uint16_t)port : usual;
    return host_parse(text, length, endpoint->host) &&
           (*text == '[' || !strchr(endpoint->host, ':'));
}

bool endpoint_parse_pattern(const char *text, struct endpoint *endpoint)
{
    if (strncmp(text, "*.", 2) != 0)
        return endpoint_parse(text, strlen(text), 0, endpoint);
    return endpoint_parse(text + 2, strlen(text + 2), 0, endpoint) && add_wildcard(endpoint->host);
}

bool endpoint_equals(const struct endpoint *a, const struct endpoint *b)
{
    return a->port == b->port && !strcmp(a->host, b->host);
}

struct endpoint_text endpoint_format(const struct endpoint *endpoint, uint16_t usual)
{
    const bool six = strchr(endpoint->host, ':');
    struct endpoint_text out;
    char port[8] = "";

    if (endpoint->port != usual)
        snprintf(port, sizeof(port), ":%u", endpoint->port);
    snprintf(out.text, sizeof(out.text), "%s%.255s%s%.6s", six ? "[" : "", endpoint->host,
             six ? "]" : "", port);
    return out;
}
