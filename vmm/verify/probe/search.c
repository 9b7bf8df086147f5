/* Searches the guest for tokens. The image's files are skipped, since they predate every token. */
#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/verify/probe/requests.h"
#include "vmm/verify/token.h"

#define SCAN_MAX (16 * MIB) /* of one file, or one region of memory */
#define CHUNK (256 * KIB)
#define TOKENS_MAX 1000
#define ENTRIES_MAX 5000 /* in each folder, with all below it */

/* nftw() passes no context. */
static struct {
    json_object *tokens;
    int64_t since;
    int64_t files;
    size_t entries;
    bool shallow;
} search;

static void scan_bytes(const char *data, size_t size, const char *location)
{
    struct token_search within = {data, .size = size};

    for (struct token token; token_next(&within, &token);) {
        if (json_object_object_length(search.tokens) < TOKENS_MAX)
            json_set_text(search.tokens, token.text, location);
    }
}

/* Returns whether anything could be read. */
static bool scan_range(int fd, uint64_t start, uint64_t size, const char *location)
{
    static char chunk[CHUNK + 2 * TOKEN_LENGTH];
    bool was_read = false;

    for (uint64_t done = 0; done < MIN(size, SCAN_MAX); done += CHUNK) {
        ssize_t count = pread(fd, chunk, MIN(sizeof(chunk), size - done), (off_t)(start + done));
        if (count <= 0)
            break;
        scan_bytes(chunk, (size_t)count, location);
        was_read = true;
    }
    return was_read;
}

static bool scan_file(const char *path, uint64_t start, uint64_t size)
{
    SCOPED_FD int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    const bool was_read = fd >= 0 && scan_range(fd, start, size, path);

    search.files += was_read;
    return was_read;
}

static int visit(const char *path, const struct stat *info, int kind, struct FTW *position)
{
    if (kind == FTW_F && S_ISREG(info->st_mode) && info->st_ctime >= search.since)
        scan_file(path, 0, SCAN_MAX);
    if (++search.entries > ENTRIES_MAX)
        return FTW_STOP;
    return kind == FTW_D && search.shallow && position->level > 0 ? FTW_SKIP_SUBTREE : FTW_CONTINUE;
}

static void scan_folder(const char *path)
{
    search.entries = 0;
    search.shallow = !strcmp(path, "/");
    nftw(path, visit, 32, FTW_PHYS | FTW_ACTIONRETVAL);
}

static bool scan_memory(const char *process)
{
    char path[NAME_MAX + 16];
    char line[PATH_MAX + 128];
    bool was_read = false;

    snprintf(path, sizeof(path), "/proc/%s/maps", process);
    FILE *maps = fopen(path, "re");
    snprintf(path, sizeof(path), "/proc/%s/mem", process);
    SCOPED_FD int memory = open(path, O_RDONLY | O_CLOEXEC);
    while (maps && fgets(line, sizeof(line), maps)) {
        char *rest;
        const uint64_t start = strtoull(line, &rest, 16);
        const uint64_t end = strtoull(rest + 1, &rest, 16);
        if (!strncmp(rest, " rw", 3))
            was_read |= scan_range(memory, start, end - start, path);
    }
    if (maps)
        fclose(maps);
    return was_read;
}

/* Scans other processes' memory. The probe's own holds every token that it has been sent. */
static int64_t scan_processes(void)
{
    DIR *listing = opendir("/proc");
    int64_t count = 0;

    /* cppcheck-suppress readdirCalled ; the stream is not shared */
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        const long pid = strtol(entry->d_name, NULL, 10);
        count += pid > 0 && pid != getpid() && scan_memory(entry->d_name);
    }
    if (listing)
        closedir(listing);
    return count;
}

json_object *probe_request_search(json_object *argument)
{
    json_object *folders = json_get(argument, "folders", json_type_array);
    json_object *found = json_new_object();
    int64_t offset;

    search.tokens = json_new_object();
    search.files = 0;
    search.since = json_object_get_int64(json_get(argument, "since", json_type_int));
    json_set_int(found, "processes", scan_processes());
    scan_file("/proc/cmdline", 0, SCAN_MAX);
    scan_file("/proc/self/environ", 0, SCAN_MAX);
    for (size_t i = 0; folders && i < json_object_array_length(folders); i++)
        scan_folder(json_text(json_object_array_get_idx(folders, i)));
    if (json_get_int(argument, "disk_offset", 0, INT64_MAX, &offset))
        json_set_flag(found, "disk", scan_file("/dev/vdb", (uint64_t)offset, TOKEN_LENGTH));
    json_set(found, "tokens", search.tokens);
    json_set_int(found, "files", search.files);
    return found;
}
