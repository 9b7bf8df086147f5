/* Fills a template's page cache, so that each clone does not read and unpack the same files. */
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "guest-agent/boot/boot.h"
#include "vmm/base/fd.h"
#include "vmm/protocol/tree.h"

/* An image may put anything under these names, so both the bytes and the visits are bounded. */
#define BYTES_MAX (48 * MIB)
#define VISITS_MAX 4096

/* Most needed first: each of the names, which are globs, in each of the folders. */
static const struct {
    const char *folders;
    const char *names;
} wanted[] = {
    {"etc", "passwd group ld.so.cache nsswitch.conf localtime locale.alias"},
    {"lib lib64 lib/*-linux-gnu", "ld-*.so.? libc.so.6"},
    {"bin usr/bin", "sh true env cat echo bash"},
    {"usr/lib/locale/C.utf8", "LC_*"},
    {"usr/local/bin usr/bin", "python3"},
    {"lib/*-linux-gnu usr/local/lib",
     "libm.so.6 libz.so.1 libexpat.so.1 libtinfo.so.6 libselinux.so.1 libpcre2-8.so.0 "
     "libpython3.*.so.1.0"},
    {"usr/lib/python3.*/encodings/__pycache__ usr/local/lib/python3.*/encodings/__pycache__",
     "__init__.*[0-9].pyc aliases.*[0-9].pyc utf_8.*[0-9].pyc"},
};

struct budget {
    uint64_t bytes;
    unsigned visits;
};

static void read_file(int folder, const char *name, struct budget *left)
{
    static char chunk[16 * KIB];
    struct stat info;

    if (fstatat(folder, name, &info, 0) < 0 || !S_ISREG(info.st_mode) ||
        (uint64_t)info.st_size > left->bytes)
        return;
    left->bytes -= (uint64_t)info.st_size;
    SCOPED_FD int fd = openat(folder, name, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    for (off_t done = 0; done < info.st_size; done += (off_t)sizeof(chunk)) {
        if (read(fd, chunk, sizeof(chunk)) <= 0)
            break;
    }
}

static void read_matches(int folder, const char *pattern, struct budget *left);

static void visit(int folder, const char *name, const char *rest, struct budget *left)
{
    if (left->visits == 0)
        return;
    left->visits--;
    if (!*rest) {
        read_file(folder, name, left);
        return;
    }
    SCOPED_FD int inner = openat(folder, name, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (inner >= 0)
        read_matches(inner, rest + 1, left);
}

/* glob(3) would link the name service, which a static program cannot have. */
static void read_matches(int folder, const char *pattern, struct budget *left)
{
    SCOPED(tree_listing_free) struct tree_listing listing = {0};
    size_t length = strcspn(pattern, "/");
    char part[NAME_MAX + 1] = "";

    memcpy(part, pattern, length);
    if (!strpbrk(part, "*?[")) {
        visit(folder, part, pattern + length, left);
    } else if (tree_list(folder, &listing) == 0) {
        for (int i = 0; i < listing.count; i++) {
            if (fnmatch(part, listing.entries[i]->d_name, 0) == 0)
                visit(folder, listing.entries[i]->d_name, pattern + length, left);
        }
    }
}

static const char *next_word(const char *words)
{
    words += strcspn(words, " ");
    return words + (*words == ' ');
}

void boot_warm(void)
{
    struct sysinfo memory = {0};

    sysinfo(&memory);
    struct budget left = {MIN(BYTES_MAX, memory.freeram * memory.mem_unit / 4), VISITS_MAX};
    for (size_t i = 0; i < ARRAY_LEN(wanted); i++) {
        for (const char *folder = wanted[i].folders; *folder; folder = next_word(folder)) {
            for (const char *name = wanted[i].names; *name; name = next_word(name)) {
                char pattern[NAME_MAX + 1];
                snprintf(pattern, sizeof(pattern), "%.*s/%.*s", (int)strcspn(folder, " "), folder,
                         (int)strcspn(name, " "), name);
                read_matches(AT_FDCWD, pattern, &left);
            }
        }
    }
    sync();
}
