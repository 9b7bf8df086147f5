#include "vmm/server/inline_policy.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/buffer.h"
#include "vmm/base/fd.h"
#include "vmm/base/json.h"
#include "vmm/base/memory.h"
#include "vmm/base/paths.h"
#include "vmm/base/room.h"
#include "vmm/base/sha256.h"

#define FOLDER "policies"
#define LINE_SIZE_MAX (4 * MIB)

/* The writer keeps its end open, so this cannot wait for the end of the file. */
static int read_line(int fd, struct buffer *line, struct error *err)
{
    char piece[16 * KIB];
    ssize_t size;

    do {
        size = TEMP_FAILURE_RETRY(read(fd, piece, sizeof(piece)));
        if (size < 0)
            return fail_errno(err, "cannot read the policy");
        buffer_append(line, piece, (size_t)size);
        if (line->size > LINE_SIZE_MAX)
            return fail(err, ERROR_BAD_POLICY, "the policy is over 4 MiB");
    } while (size > 0 && !memchr(piece, '\n', (size_t)size));
    return 0;
}

/* Another server may be storing the same policy, so the file gets its name only once it is whole.
 */
static int write_once(const char *name, const struct buffer *text, struct error *err)
{
    SCOPED_FD int folder = paths_open_state(FOLDER, err);

    if (folder < 0)
        return -1;
    if (faccessat(folder, name, F_OK, 0) == 0)
        return 0;
    /* Not O_TMPFILE, which NFS and some overlay file systems lack. */
    SCOPED_FREE char *draft = text_format("%s/.draft-XXXXXX", fd_path(folder).text);
    SCOPED_FD int file = mkostemp(draft, O_CLOEXEC);
    if (file < 0 || fd_write_all(file, text->data, text->size) < 0 || fsync(file) < 0 ||
        renameat(AT_FDCWD, draft, folder, name) < 0) {
        const int status = fail_state_write(err, "cannot store the policy");

        if (file >= 0)
            unlink(draft);
        return status;
    }
    return 0;
}

int inline_policy_store(int fd, char path[PATH_MAX], struct error *err)
{
    SCOPED_BUFFER struct buffer line = {0};
    SCOPED_BUFFER struct buffer text = {0};
    char working[PATH_MAX];
    char state[PATH_MAX];

    if (read_line(fd, &line, err) < 0 || paths_state(state, err) < 0)
        return -1;
    if (line.size == 0 || *line.data != '{')
        return fail(err, ERROR_BAD_POLICY,
                    "with --policy -, stdin must begin with a JSON object on one line");
    if (!getcwd(working, sizeof(working)))
        return fail_errno(err, "cannot find the working folder");
    /* The text is not parsed here, so that the loader reads exactly what was given. */
    SCOPED_JSON json_object *folder = json_object_new_string(working);
    buffer_printf(&text, "{\"base_folder\": %s, ", json_format(folder, false, NULL));
    buffer_append(&text, line.data + 1, line.size - 1);

    SCOPED_FREE char *name = text_format("%s.json", sha256_of(text.data, text.size).hex);
    if (snprintf(path, PATH_MAX, "%s/" FOLDER "/%s", state, name) >= PATH_MAX)
        return fail(err, ERROR_BAD_PATH, "the state folder's path is too long");
    return write_once(name, &text, err);
}
