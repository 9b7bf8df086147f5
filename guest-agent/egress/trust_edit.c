#include "guest-agent/egress/trust_edit.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <fts.h>
#include <stdio.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/stat.h>
#include <unistd.h>

#include "guest-agent/egress/java_store.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"

/* The journal has a line for each path, after one of the two marks. */
#define CREATED '+'
#define EDITED '='

#define FILE_MAX (16 * MIB)
#define BLOCK_START "\n# Added by mayfly, for this sandbox only\n"
#define BLOCK_END "\n# End of what mayfly added\n"

static void edit_text(struct bytes old, const char *added, struct buffer *out)
{
    const uint8_t *end = old.data + old.size;
    const uint8_t *at = old.data;

    for (const uint8_t *start, *stop;
         (start = memmem(at, (size_t)(end - at), BLOCK_START, strlen(BLOCK_START))) &&
         (stop = memmem(start, (size_t)(end - start), BLOCK_END, strlen(BLOCK_END)));
         at = stop + strlen(BLOCK_END))
        buffer_append(out, at, (size_t)(start - at));
    buffer_append(out, at, (size_t)(end - at));
    if (added)
        buffer_printf(out, BLOCK_START "%s" BLOCK_END, added);
}

/* Cutting bytes out of anything else, such as an archive or a program, would break it. */
static bool is_text(const struct buffer *content)
{
    return content->size > 0 && strlen(content->data) == content->size;
}

static bool remove_text(const struct buffer *old, const char *removed, struct buffer *out)
{
    const char *at = old->data;

    if (!is_text(old))
        return false;
    for (const char *found; (found = strstr(at, removed)); at = found + strlen(removed))
        buffer_append(out, at, (size_t)(found - at));
    buffer_append(out, at, strlen(at));
    return out->size != old->size;
}

static bool is_own_json(const char *text)
{
    return text && !strncmp(text, TRUST_JSON_START, strlen(TRUST_JSON_START));
}

/* Returns whether `out` is new content for the file. An `edit` of NULL takes out what was added. */
static bool edit_content(const struct buffer *old, const struct trust_edit *edit,
                         struct buffer *out)
{
    static const struct certificates none;
    const char *text = edit ? edit->text : NULL;

    if (edit && edit->removed)
        return remove_text(old, edit->removed, out);
    if (is_own_json(text) || is_own_json(old->data)) {
        if (old->size > 0 && !is_own_json(old->data))
            return false;
        buffer_printf(out, "%s", text ?: "");
    } else if (text) {
        if (old->size > 0 && strstr(old->data, text))
            return false;
        edit_text(BYTES_OF(*old), text, out);
    } else if (!java_store_edit(BYTES_OF(*old), edit ? edit->certificates : &none, out)) {
        if (edit || !is_text(old))
            return false;
        out->size = 0;
        edit_text(BYTES_OF(*old), NULL, out);
    }
    return out->size != old->size ||
           (old->size > 0 && memcmp(out->data, old->data, old->size) != 0);
}

/* Returns 1 if the file needs the edit, and then `out` is its new content. */
static int prepare(int file, const struct trust_edit *edit, struct stat *info, struct buffer *out)
{
    SCOPED_BUFFER struct buffer old = {0};
    struct error ignored;

    if (fstat(file, info) < 0)
        return -1;
    if (!S_ISREG(info->st_mode) || (uint64_t)info->st_size > FILE_MAX)
        return 0;
    return buffer_read_fd(&old, file, "", FILE_MAX, &ignored) < 0 ? -1
                                                                  : edit_content(&old, edit, out);
}

/* Only reads, since opening an image's file for writing would copy it up. The kernel refuses a read
 * lease while a program has the file open for writing. */
static int needs_edit(const char *path, const struct trust_edit *edit)
{
    SCOPED_FD int file = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    SCOPED_BUFFER struct buffer unused = {0};
    struct stat info;

    if (file < 0)
        return errno == ENOENT || errno == ENOTDIR ? 0 : -1;
    if (edit && fcntl(file, F_SETLEASE, F_RDLCK) < 0 && errno == EAGAIN)
        return 0;
    return prepare(file, edit, &info, &unused);
}

/* In place, which keeps the owner, the mode and any links. With a write lease, programs that open
 * the file wait until it is whole. Space is reserved first, so a full disk cannot cut it short. */
static int rewrite(const char *path, const struct trust_edit *edit)
{
    SCOPED_FD int file = open(path, O_RDWR | O_NOCTTY | O_CLOEXEC);
    SCOPED_BUFFER struct buffer content = {0};
    struct stat info;

    if (file < 0)
        return -1;
    fcntl(file, F_SETLEASE, F_WRLCK);
    const int needed = prepare(file, edit, &info, &content);
    if (needed <= 0)
        return needed;
    if ((edit && !edit->removed &&
         fallocate(file, FALLOC_FL_KEEP_SIZE, 0, (off_t)content.size) < 0) ||
        fd_write_at(file, content.data, content.size, 0) < 0 ||
        ftruncate(file, (off_t)content.size) < 0)
        return -1;
    return futimens(file, (struct timespec[]){info.st_atim, info.st_mtim});
}

/* The caller may be acting as the owner of a home folder. */
static int note(char mark, const char *path)
{
    SCOPED_FREE char *line = text_format("%c%s\n", mark, path);
    const uid_t acting = (uid_t)setfsuid(0);
    SCOPED_FD int journal = open(TRUST_JOURNAL, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);

    setfsuid(acting);
    return journal < 0 || strchr(path, '\n') ? -1 : fd_write_all(journal, line, strlen(line));
}

static int create(const char *path)
{
    SCOPED_FREE char *part = text_copy(path);
    struct stat info;

    for (char *slash = part; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        if (lstat(part, &info) < 0 && (note(CREATED, part) < 0 || mkdir(part, 0755) < 0))
            return -1;
    }
    return note(CREATED, path) < 0 ? -1 : mknod(path, S_IFREG | 0644, 0);
}

void trust_edit_apply(const char *path, const struct trust_edit *edit)
{
    struct stat info;

    if (edit->creates && lstat(path, &info) < 0 && (errno != ENOENT || create(path) < 0))
        return;
    if (needs_edit(path, edit) > 0 && note(EDITED, path) == 0)
        rewrite(path, edit);
}

static int restore(const char *path, struct error *err)
{
    const int needed = needs_edit(path, NULL);

    return needed < 0 || (needed && rewrite(path, NULL) < 0)
               ? fail_errno(err, "cannot take the sandbox's CA out of %s", path)
               : 0;
}

/* Looks for its DER, and for the first line of its base64, which has its random serial number. */
static bool holds(const char *path, const struct certificate *ca)
{
    const char *line = strchr(ca->pem.data, '\n') + 1;
    SCOPED_BUFFER struct buffer content = {0};
    struct error ignored;

    return buffer_read_file(&content, path, FILE_MAX, &ignored) == 0 && content.size > 0 &&
           (memmem(content.data, content.size, line, strcspn(line, "\n")) ||
            memmem(content.data, content.size, ca->der.data, ca->der.size));
}

/* A store may have been given only the host's roots. A copy of such a one is known by its name. */
static int clean_copy(const char *path, const struct certificate *ca, struct error *err)
{
    struct stat info;

    if (lstat(path, &info) < 0 || !S_ISREG(info.st_mode) || (uint64_t)info.st_size > FILE_MAX)
        return 0;
    if (!holds(path, ca))
        return fnmatch("*@(.pem|.crt|.jks|.p12|cacerts)", path, FNM_EXTMATCH) ? 0
                                                                              : restore(path, err);
    if (restore(path, err) < 0)
        return -1;
    rewrite(path, &(struct trust_edit){.removed = ca->pem.data});
    return holds(path, ca) ? fail(err, ERROR_GUEST_ERROR,
                                  "%s holds the sandbox's temporary CA, which no image may trust: "
                                  "remove it from that file",
                                  path)
                           : 0;
}

int trust_edit_clean_copies(int changes, const struct certificate *ca, struct error *err)
{
    SCOPED_FREE char *top = text_format("%s/.", fd_path(changes).text);
    /* cppcheck-suppress nullPointer ; the order may be left out */
    FTS *walk = fts_open((char *[]){top, NULL}, FTS_PHYSICAL | FTS_NOCHDIR | FTS_NOSTAT, NULL);
    int status = 0;

    if (!walk)
        return fail_errno(err, "cannot list the sandbox's changes");
    for (const FTSENT *entry; status == 0 && (entry = fts_read(walk));)
        status = clean_copy(entry->fts_path + strlen(top), ca, err);
    fts_close(walk);
    return status;
}

/* What a program has since put in a created file or folder stays. */
static void remove_if_empty(const char *path)
{
    struct stat info;

    if (rmdir(path) < 0 && lstat(path, &info) == 0 && S_ISREG(info.st_mode) && info.st_size == 0)
        unlink(path);
}

static int read_journal(struct buffer *journal, struct error *err)
{
    return access(TRUST_JOURNAL, F_OK) < 0
               ? 0
               : buffer_read_file(journal, TRUST_JOURNAL, FILE_MAX, err);
}

json_object *trust_edit_list(struct error *err)
{
    SCOPED_BUFFER struct buffer journal = {0};
    char real[PATH_MAX];

    if (read_journal(&journal, err) < 0)
        return NULL;
    json_object *files = json_new_object();
    for (char *rest = journal.data, *line; (line = strsep(&rest, "\n"));) {
        if (*line && realpath(line + 1, real))
            json_set_flag(files, real, *line == CREATED || json_get_flag(files, real));
    }
    return files;
}

bool trust_edit_read_original(const char *path, struct buffer *out)
{
    SCOPED_FD int file = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    struct stat info;

    return file >= 0 && prepare(file, NULL, &info, out) > 0;
}

int trust_edit_undo(struct error *err)
{
    SCOPED_BUFFER struct buffer journal = {0};

    if (read_journal(&journal, err) < 0)
        return -1;
    for (char *end; journal.size > 0; journal.size = end ? (size_t)(end + 1 - journal.data) : 0) {
        journal.data[journal.size - 1] = '\0';
        end = memrchr(journal.data, '\n', journal.size);
        const char *line = end ? end + 1 : journal.data;
        if (*line == EDITED && restore(line + 1, err) < 0)
            return -1;
        if (*line == CREATED)
            remove_if_empty(line + 1);
    }
    unlink(TRUST_JOURNAL);
    return 0;
}
