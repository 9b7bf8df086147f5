#include "vmm/egress/url_path.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/memory.h"

/* The byte that `text` starts by escaping, or -1. */
static int escaped_byte(const char *text, size_t size)
{
    if (size < 3 || text[0] != '%' || !isxdigit((unsigned char)text[1]) ||
        !isxdigit((unsigned char)text[2]))
        return -1;
    return (int)strtol((const char[]){text[1], text[2], '\0'}, NULL, 16);
}

/* Decodes what needs no escape, and writes the other escapes in upper case. A '%' that starts no
 * escape stays. So does an escape just after one, since decoding it could complete another. */
static void normalise_escapes(const char *path, size_t size, char *out)
{
    size_t used = 0;

    for (size_t i = 0; i < size; i++) {
        const int byte = escaped_byte(path + i, size - i);
        const bool follows_stray =
            (used >= 1 && out[used - 1] == '%') ||
            (used >= 2 && out[used - 2] == '%' && isxdigit((unsigned char)out[used - 1]));

        if (byte < 0) {
            out[used++] = path[i];
            continue;
        }
        if (!follows_stray && (isalnum(byte) || (byte && strchr("-._~", byte))))
            out[used++] = (char)byte;
        else
            used += (size_t)snprintf(out + used, 4, "%%%02X", (unsigned char)byte);
        i += 2;
    }
    out[used] = '\0';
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
    if (size == 0 || *path != '/')
        return false;
    normalise_escapes(path, size, out);
    remove_dot_segments(out);
    return true;
}

/* The most that a chain of servers could make of a path: escapes decoded until none is left, and
 * backslashes as slashes. A NUL becomes a line feed, which is refused in the same way. */
static char *read_loosely(const char *path)
{
    char *out = memory_new(1, strlen(path) + 1);
    size_t used = 0;

    for (; *path; path++) {
        out[used++] = *path;
        for (int byte; used >= 3 && (byte = escaped_byte(out + used - 3, 3)) >= 0; used -= 2)
            out[used - 3] = (char)(byte ? byte : '\n');
        if (out[used - 1] == '\\')
            out[used - 1] = '/';
    }
    out[used] = '\0';
    return out;
}

char *url_path_simplify(const char *path)
{
    char *loose = read_loosely(path);
    size_t used = 0;

    for (const char *at = loose; *at; at++) {
        if (at[0] != '/' || at[1] != '/')
            loose[used++] = *at;
    }
    loose[used] = '\0';
    remove_dot_segments(loose);
    return loose;
}

/* Whether a segment is one or two dots, once a server has stripped what follows them. */
static bool has_dot_segment(const char *path)
{
    for (const char *at = path; (at = strstr(at, "/.")); at++) {
        const unsigned char next = (unsigned char)at[at[2] == '.' ? 3 : 2];
        if (strchr("/;?#", next) || (at[2] == '.' && (!isgraph(next) || next == '%')))
            return true;
    }
    return false;
}

/* An escaped slash alone is harmless: a '*' matches it whether or not the server decodes it. */
static const char *find_ambiguity(const char *pattern, const char *path)
{
    if (!strcmp(pattern, "*") || !strcmp(pattern, "/*"))
        return NULL;
    SCOPED_FREE char *loose = read_loosely(path);
    SCOPED_FREE char *wanted = read_loosely(pattern);
    const char *star = strchr(pattern, '*');

    if (has_dot_segment(loose))
        return "it has a disguised dot segment";
    if (strpbrk(loose, "\t\r\n"))
        return "it has an escaped tab, line end or NUL";
    if (strpbrk(loose, "\xc0\xc1") || strcasestr(loose, "%u00"))
        return "it has overlong UTF-8 or a %u escape";
    /* Some servers ignore what follows these, which may be the text that a pattern requires. */
    for (const char *stop = ";?#"; star && star[1] && *stop; stop++) {
        if (strchr(loose, *stop) && !strchr(wanted, *stop))
            return "it has a ';', '?' or '#' that could hide its end";
    }
    return NULL;
}

static bool matches_literally(const char *pattern, const char *path)
{
    const char *star = strchr(pattern, '*');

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

static bool matches_as_written(const char *pattern, const char *path)
{
    SCOPED_FREE char *normal = memory_new(1, strlen(pattern) + 1);

    normalise_escapes(pattern, strlen(pattern), normal);
    return matches_literally(normal, path);
}

bool url_path_matches(const char *pattern, const char *path)
{
    return matches_as_written(pattern, path) && !find_ambiguity(pattern, path);
}

const char *url_path_ambiguity(const char *pattern, const char *path)
{
    return matches_as_written(pattern, path) ? find_ambiguity(pattern, path) : NULL;
}
