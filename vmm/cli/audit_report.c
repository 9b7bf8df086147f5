#include "vmm/cli/audit_report.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/review/story.h"

/* The log is an operand, so someone who takes --html for a flag would name the log here. */
static int check_replaceable(const char *path, struct error *err)
{
    char start[sizeof(STORY_HTML_OPENING)];
    struct stat info;

    if (stat(path, &info) < 0 || !S_ISREG(info.st_mode) || info.st_size == 0 ||
        (fd_read_text(AT_FDCWD, path, start, sizeof(start)) > 0 &&
         !strcasecmp(start, STORY_HTML_OPENING)))
        return 0;
    const char *extension = strrchr(path, '.');
    if (extension && (!strcasecmp(extension, ".html") || !strcasecmp(extension, ".htm")))
        return 0;
    return fail(err, ERROR_EXISTS, "%s is not an HTML page, so --html will not replace it", path);
}

/* The page is as private as the log. */
static int write_page(struct story *story, const char *path, struct error *err)
{
    SCOPED_FD int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOCTTY, 0600);
    FILE *file = fd < 0 ? NULL : fdopen(fd, "w");

    if (!file)
        return fail_errno(err, "cannot create %s", path);
    fd = -1;
    const int status = story_write(story, file, err);
    if (fclose(file) != 0 && status == 0)
        return fail_errno(err, "cannot write %s", path);
    return status;
}

int audit_report(const struct task_query *query, const char *html, struct error *err)
{
    SCOPED(story_free) struct story story = {.format = html ? &story_as_html : &story_as_text};
    const bool to_file = html && strcmp(html, "-") != 0;

    if ((to_file && check_replaceable(html, err) < 0) || story_read(&story, query, err) < 0 ||
        (to_file ? write_page(&story, html, err) : story_write(&story, stdout, err)) < 0)
        return -1;
    *err = story.chain.fault;
    return err->code ? -1 : 0;
}
