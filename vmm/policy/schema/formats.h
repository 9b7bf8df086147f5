/* The values of "format" that are checked. docs/policy.md says what each accepts. */
#pragma once

#include <stdbool.h>

/* `text` is valid UTF-8. Each test runs in linear time. */
typedef bool format_test(const char *text);

/* NULL for a format that is not checked. */
format_test *format_find(const char *name);

/* In format_time.c and format_address.c. */
format_test format_is_date, format_is_time, format_is_date_time, format_is_duration;
format_test format_is_hostname, format_is_email, format_is_ipv4, format_is_ipv6;
format_test format_is_uri, format_is_uri_reference, format_is_iri, format_is_iri_reference;

#define FORMAT_DIGITS "0123456789"
#define FORMAT_HEX FORMAT_DIGITS "abcdefABCDEF"
#define FORMAT_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
#define FORMAT_ALPHANUMERIC FORMAT_LETTERS FORMAT_DIGITS
