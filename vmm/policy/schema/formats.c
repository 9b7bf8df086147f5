#include "vmm/policy/schema/formats.h"

#include <string.h>

#include "vmm/base/macros.h"

#define UUID_VERSION_AT 14
#define UUID_VARIANT_AT 19

static bool is_uuid(const char *text)
{
    static const size_t groups[] = {8, 4, 4, 4, 12};

    for (size_t i = 0; i < ARRAY_LEN(groups); i++) {
        if (strspn(text, FORMAT_HEX) != groups[i] ||
            text[groups[i]] != (i + 1 < ARRAY_LEN(groups) ? '-' : '\0'))
            return false;
        text += groups[i] + 1;
    }
    return true;
}

/* Pydantic has a format for each version. */
#define UUID_TEST(version)                                                                         \
    static bool is_uuid##version(const char *text)                                                 \
    {                                                                                              \
        return is_uuid(text) && text[UUID_VERSION_AT] == '0' + (version) &&                        \
               strchr("89abAB", text[UUID_VARIANT_AT]);                                            \
    }
UUID_TEST(1)
UUID_TEST(3)
UUID_TEST(4)
UUID_TEST(5)
UUID_TEST(6)
UUID_TEST(7)
UUID_TEST(8)

static bool is_ip_address(const char *text)
{
    return format_is_ipv4(text) || format_is_ipv6(text);
}

static bool is_json_pointer(const char *text)
{
    for (const char *at = text; (at = strchr(at, '~')); at++) {
        if (at[1] != '0' && at[1] != '1')
            return false;
    }
    return !*text || *text == '/';
}

static bool is_relative_json_pointer(const char *text)
{
    const size_t digits = *text == '0' ? 1 : strspn(text, FORMAT_DIGITS);

    return digits > 0 && (!strcmp(text + digits, "#") || is_json_pointer(text + digits));
}

static bool is_base64_of(const char *text, const char *alphabet, bool needs_padding)
{
    const size_t digits = strspn(text, alphabet);
    const size_t padding = strspn(text + digits, "=");

    return !text[digits + padding] && digits % 4 != 1 &&
           (padding == (4 - digits % 4) % 4 || (padding == 0 && !needs_padding));
}

static bool is_base64(const char *text)
{
    return is_base64_of(text, FORMAT_ALPHANUMERIC "+/", true);
}

static bool is_base64url(const char *text)
{
    return is_base64_of(text, FORMAT_ALPHANUMERIC "-_", false);
}

format_test *format_find(const char *name)
{
    static const struct {
        const char *name;
        format_test *test;
    } formats[] = {
        {"date", format_is_date},
        {"time", format_is_time},
        {"date-time", format_is_date_time},
        {"duration", format_is_duration},
        {"email", format_is_email},
        {"hostname", format_is_hostname},
        {"ipv4", format_is_ipv4},
        {"ipv6", format_is_ipv6},
        {"ipvanyaddress", is_ip_address},
        {"uri", format_is_uri},
        {"url", format_is_uri},
        {"uri-reference", format_is_uri_reference},
        {"iri", format_is_iri},
        {"iri-reference", format_is_iri_reference},
        {"uuid", is_uuid},
        {"uuid1", is_uuid1},
        {"uuid3", is_uuid3},
        {"uuid4", is_uuid4},
        {"uuid5", is_uuid5},
        {"uuid6", is_uuid6},
        {"uuid7", is_uuid7},
        {"uuid8", is_uuid8},
        {"json-pointer", is_json_pointer},
        {"relative-json-pointer", is_relative_json_pointer},
        {"byte", is_base64},
        {"base64", is_base64},
        {"base64url", is_base64url},
    };

    for (size_t i = 0; i < ARRAY_LEN(formats); i++) {
        if (!strcmp(formats[i].name, name))
            return formats[i].test;
    }
    return NULL;
}
