#include "vmm/egress/url_path.h"

#include <ctype.h>
#include <string.h>

/* Decodes what needs no escape, and writes the other escapes in upper case. */
static bool normalise_escapes(const char *path, size_t size, char *out)
{
    for (size_t i = 0; i < size; i++) {
        if (path[i] != '%') {
            *out++ = path[i];
            continue;
        }
        if (size - i < 3 || !isxdigit((unsigned char)path[i + 1]) ||
            !isxdigit((unsigned char)path[i + 2]))
            return false;
        const char digits[] = {(char)toupper(path[i + 1]), (char)toupper(path[i + 2]), '\0'};
        const int byte = (int)strtol(digits, NULL, 16);
        if (byte == 0)
            return false;
        if (isalnum(byte) || strchr("-._~", byte)) {
            *out++ = (char)byte;
        } else {
            *out++ = '%';
            out = mempcpy(out, digits, 2);
        }
        i += 2;
    }
    *out = '\0';
    return true;
}

static void remove_dot_segments(char *path)
{
    char *end = path;

    for (const char *next = path; *next;) {
        const size_t length = 1 + strcspn(next + 1, "/");
        const bool is_dots = length > 1 && length <= 3 && !strncmp(next, "/..", length);

        if (!is_dots) {
            memmove(end, next, length);
            end += length;
        }
        if (is_dots && length == 3) {
            char *parent = memrchr(path, '/', (size_t)(end - path));
            end = parent ? parent : path;
        }
        next += length;
        if (is_dots && !*next)
            *end++ = '/';
    }
    *end = '\0';
}

bool url_path_normalise(const char *path, size_t size, char *out)
{
    if (size == 0 || *path != '/' || !normalise_escapes(path, size, out))
        return false;
    remove_dot_segments(out);
    return true;
}

static bool is_ambiguous(const char *pattern, const char *path)
{
    /* Backslashes, twice-escaped separators, overlong UTF-8, the blanks that URL parsers remove,
     * and dots with something after them that a server may strip. */
    static const char *const tricks[] = {"\\",   "%5C", "%252E", "%252F", "%255C", "%2525",
                                         "%C0",  "%C1", "\xc0",  "\xc1",  "/..;",  "/.;",
                                         "/..%", "%09", "%0A",   "%0D"};
    /* Some servers ignore what follows these, which may be the text that a pattern requires. */
    static const char *const stops[] = {";", "%3B", "%3F", "%23"};
    const char *star = strchr(pattern, '*');

    for (size_t i = 0; i < ARRAY_LEN(tricks); i++) {
        if (strcasestr(path, tricks[i]))
            return true;
    }
    for (size_t i = 0; star && star[1] && i < ARRAY_LEN(stops); i++) {
        if (strstr(path, stops[i]) && !strstr(pattern, stops[i]))
            return true;
    }
    return strstr(path, "%2F") && (!strstr(pattern, "%2F") || strstr(path, ".."));
}

bool url_path_matches(const char *pattern, const char *path)
{
    const char *star = strchr(pattern, '*');

    if (is_ambiguous(pattern, path))
        return false;
    if (!star)
        return !strcmp(pattern, path);
    if (strncmp(pattern, path, (size_t)(star - pattern)) != 0)
        return false;
    path += star - pattern;
    size_t left = strlen(path);
    /* Matching each piece between stars as early as possible never needs backtracking. */
    for (pattern = star + 1; (star = strchr(pattern, '*')); pattern = star + 1) {
        const size_t length = (size_t)(star - pattern);
        const char *found = memmem(path, left, pattern, length);
        if (!found)
            return false;
        left -= (size_t)(found - path) + length;
        path = found + length;
    }
    return left >= strlen(pattern) && !strcmp(path + left - strlen(pattern), pattern);
}
