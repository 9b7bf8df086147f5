#include "vmm/patch/git_names.h"

#include <ctype.h>
#include <fnmatch.h>
#include <limits.h>
#include <string.h>

#define SHORT_NAME_LENGTH 8

/* Whether `at` begins with the UTF-8 of a character that HFS+ leaves out of names: U+200C to
 * U+200F, U+202A to U+202E, U+206A to U+206F, or U+FEFF. */
static bool is_ignorable(const unsigned char *at)
{
    if (at[0] == 0xe2 && at[1] == 0x80)
        return (at[2] >= 0x8c && at[2] <= 0x8f) || (at[2] >= 0xaa && at[2] <= 0xae);
    if (at[0] == 0xe2 && at[1] == 0x81)
        return at[2] >= 0xaa && at[2] <= 0xaf;
    return at[0] == 0xef && at[1] == 0xbb && at[2] == 0xbf;
}

/* Folds a name as HFS+ and NTFS would. NTFS drops a ":stream", and final dots and spaces. */
static void fold(const char *name, char folded[NAME_MAX + 1])
{
    const unsigned char *at = (const unsigned char *)name;
    size_t length = 0;

    for (; !strchr("/\\:", *at) && length < NAME_MAX; at++) {
        if (is_ignorable(at))
            at += 2;
        else
            folded[length++] = (char)tolower(*at);
    }
    while (length > 0 && strchr(". ", folded[length - 1]))
        length--;
    folded[length] = '\0';
}

/* NTFS's short names for .gitmodules: the usual ones, and those that it makes from a hash. */
static bool is_gitmodules(const char *name)
{
    const size_t stem = strcspn(name, "~");

    if (!strcmp(name, ".gitmodules") || fnmatch("gitmod~[1-4]", name, 0) == 0)
        return true;
    return strlen(name) == SHORT_NAME_LENGTH && name[stem] && !strncmp(name, "gi7eba", stem) &&
           stem + 1 + strspn(name + stem + 1, "0123456789") == SHORT_NAME_LENGTH;
}

bool git_refuses_path(const char *path, bool is_link)
{
    char name[NAME_MAX + 1] = "";

    for (const char *at = path;; at++) {
        fold(at, name);
        if (!strcmp(name, ".git") || !strcmp(name, "git~1") || (is_link && is_gitmodules(name)))
            return true;
        if (!(at = strpbrk(at, "/\\")))
            return false;
    }
}
