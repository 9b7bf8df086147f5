#include "vmm/image/build/file_mode.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static mode_t read_classes(const char **text)
{
    static const char letters[] = "ugoa";
    static const mode_t bits[] = {S_ISUID | S_IRWXU, S_ISGID | S_IRWXG, S_ISVTX | S_IRWXO,
                                  ALLPERMS};
    mode_t classes = 0;

    for (const char *found; **text && (found = strchr(letters, **text)); ++*text)
        classes |= bits[found - letters];
    return classes ? classes : ALLPERMS;
}

static mode_t read_permissions(const char **text, mode_t mode)
{
    static const char letters[] = "rwxXstugo";
    const mode_t bits[] = {0444,
                           0222,
                           0111,
                           S_ISDIR(mode) || mode & 0111 ? 0111 : 0,
                           S_ISUID | S_ISGID,
                           S_ISVTX,
                           (mode >> 6 & 7) * 0111,
                           (mode >> 3 & 7) * 0111,
                           (mode & 7) * 0111};
    mode_t permissions = 0;

    for (const char *found; **text && (found = strchr(letters, **text)); ++*text)
        permissions |= bits[found - letters];
    return permissions;
}

bool file_mode_apply(const char *text, mode_t *mode)
{
    if (*text && !text[strspn(text, "01234567")]) {
        const unsigned long bits = strtoul(text, NULL, 8);

        *mode = (*mode & S_IFMT) | (bits & ALLPERMS);
        return bits <= ALLPERMS;
    }
    for (;; text++) {
        const mode_t classes = read_classes(&text);

        do {
            const char sign = *text++;
            if (sign != '+' && sign != '-' && sign != '=')
                return false;
            const mode_t bits = read_permissions(&text, *mode) & classes;
            *mode = sign == '-' ? *mode & ~bits : (sign == '=' ? *mode & ~classes : *mode) | bits;
        } while (*text && *text != ',');
        if (!*text)
            return true;
    }
}
