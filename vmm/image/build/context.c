#include "vmm/image/build/context.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/protocol/tree.h"

#define LINKS_MAX 40 /* as in Linux */
#define WILDCARDS "*?[\\"
/* Links to folders can make a pattern's search grow without end. */
#define MATCH_STEPS_MAX 10000000
#define RULES_PER_STEP 32 /* of .dockerignore, against which each name is checked */

void build_context_close(struct build_context *context)
{
    fd_close(&context->folder);
    dockerignore_free(&context->ignore);
}

void context_entry_close(struct context_entry *entry)
{
    fd_close(&entry->fd);
    free(TAKE(entry->state));
}

/* Replaces the link that ends at `end` in `path` with its target. */
static int splice_link(int link, char path[PATH_MAX], const char *name, const char *end)
{
    char target[PATH_MAX];
    const ssize_t length = readlinkat(link, "", target, sizeof(target));

    if (length < 0)
        return -1;
    SCOPED_FREE char *spliced = text_format("%.*s%.*s%s", *target == '/' ? 0 : (int)(name - path),
                                            path, (int)length, target, end);
    return pathname_fold("/", spliced, path) ? 0 : -1;
}

/* Walks a folded path from the root. Returns 0 at its end, or 1 after replacing its first link. */
static int walk(const struct build_context *context, char path[PATH_MAX],
                struct context_entry *entry, bool *passed_ignored)
{
    context_entry_close(entry);
    entry->state = dockerignore_enter(&context->ignore, NULL, NULL);
    entry->fd = fcntl(context->folder, F_DUPFD_CLOEXEC, 0);
    for (const char *at = path + 1; entry->fd >= 0 && *at; at += *at == '/') {
        SCOPED_FREE char *name = text_copy_n(at, strcspn(at, "/"));
        SCOPED_CONTEXT_ENTRY struct context_entry parent = *entry;
        struct stat info;

        entry->steps++;
        entry->state = dockerignore_enter(&context->ignore, parent.state, name);
        entry->fd = openat(parent.fd, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
        if (entry->fd < 0 || fstat(entry->fd, &info) < 0)
            return -1;
        if (S_ISLNK(info.st_mode)) {
            *passed_ignored |= entry->state->is_ignored;
            return splice_link(entry->fd, path, at, at + strlen(name)) < 0 ? -1 : 1;
        }
        at += strlen(name);
    }
    return entry->fd < 0 ? -1 : 0;
}

int context_find(const struct build_context *context, const char *path, struct context_entry *entry,
                 struct error *err)
{
    char folded[PATH_MAX];
    bool passed_ignored = false;
    int status = pathname_fold("/", path, folded) ? 1 : -1;

    for (int links = 0; status > 0 && links <= LINKS_MAX; links++)
        status = walk(context, folded, entry, &passed_ignored);
    if (status == 0 && passed_ignored)
        *entry->state = (struct ignore_state){.is_ignored = true};
    if (status < 0 && errno != ENOENT && errno != ENOTDIR)
        return fail_errno(err, "cannot open %.600s in the context", path);
    return status == 0;
}

int context_read(const struct build_context *context, const char *path, size_t limit,
                 struct buffer *content, struct error *err)
{
    SCOPED_CONTEXT_ENTRY struct context_entry entry = CONTEXT_ENTRY_NONE;
    const int found = context_find(context, path, &entry, err);
    struct stat info;

    if (found <= 0)
        return found;
    if (fstat(entry.fd, &info) < 0 || !S_ISREG(info.st_mode))
        return fail(err, ERROR_BAD_PATH, "%s in the context is not a file", path);
    SCOPED_FD int file = open(fd_path(entry.fd).text, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return fail_errno(err, "cannot read %s", path);
    return buffer_read_fd(content, file, path, limit, err) < 0 ? -1 : 1;
}

struct search {
    const struct build_context *context;
    json_object *matches;
    uint64_t *steps;
    unsigned depth;
    bool met_ignored;
};

static int search_from(struct search *search, const char *path, const char *pattern,
                       struct error *err);

/* A name matches itself too, so that "[id].js" needs no escapes. */
static int search_folder(struct search *search, int folder, const char *path, const char *pattern,
                         struct error *err)
{
    SCOPED(tree_listing_free) struct tree_listing listing = {0};
    SCOPED_FREE char *part = text_copy_n(pattern, strcspn(pattern, "/"));

    if (tree_list(folder, &listing) < 0)
        return fail_errno(err, "cannot list %.600s/ in the context", path);
    *search->steps += (uint64_t)listing.count;
    for (int i = 0; i < listing.count; i++) {
        const char *name = listing.entries[i]->d_name;

        if (strcmp(part, name) != 0 && fnmatch(part, name, 0) != 0)
            continue;
        SCOPED_FREE char *inner = text_format("%s/%s", path, name);
        search->depth++;
        if (search_from(search, inner, pattern + strlen(part), err) < 0)
            return -1;
        search->depth--;
    }
    return 0;
}

/* `path` has matched so far, and `pattern` is the rest: empty, or starting with a slash. */
static int search_from(struct search *search, const char *path, const char *pattern,
                       struct error *err)
{
    const char *wildcard = strpbrk(pattern, WILDCARDS);
    const char *rest =
        wildcard ? memrchr(pattern, '/', (size_t)(wildcard - pattern)) : strchr(pattern, '\0');
    SCOPED_FREE char *plain = text_format("%s%.*s", path, (int)(rest - pattern), pattern);
    SCOPED_CONTEXT_ENTRY struct context_entry entry = CONTEXT_ENTRY_NONE;
    const int found = context_find(search->context, plain, &entry, err);
    struct stat info;

    *search->steps +=
        strlen(plain) + entry.steps * (1 + search->context->ignore.count / RULES_PER_STEP);
    if (*search->steps > MATCH_STEPS_MAX || json_length(search->matches) == CONTEXT_MATCHES_MAX)
        return fail(err, ERROR_TOO_LARGE, "a pattern matches too many paths: copy their folder");
    if (found <= 0)
        return found;
    if (search->depth > TREE_DEPTH_MAX)
        return fail(err, ERROR_TOO_LARGE, "a pattern is over %d folders deep", TREE_DEPTH_MAX);
    const bool is_folder = fstat(entry.fd, &info) == 0 && S_ISDIR(info.st_mode);
    if (entry.state->is_ignored && !(is_folder && entry.state->may_keep_below))
        search->met_ignored = true;
    else if (!wildcard)
        json_append_text(search->matches, plain);
    else if (is_folder)
        return search_folder(search, entry.fd, plain, rest + 1, err);
    return 0;
}

static bool climbs_out(const char *path)
{
    long depth = 0;

    for (size_t length; depth >= 0 && *(path += strspn(path, "/")); path += length) {
        length = strcspn(path, "/");
        depth += length == 2 && !strncmp(path, "..", 2) ? -1 : length > 1 || *path != '.';
    }
    return depth < 0;
}

json_object *context_match(const struct build_context *context, const char *source, uint64_t *steps,
                           struct error *err)
{
    SCOPED_JSON json_object *matches = json_new_array();
    struct search search = {context, .matches = matches, .steps = steps};
    char pattern[PATH_MAX];

    if (context->folder < 0)
        error_set(err, ERROR_BAD_USAGE, "the build has no context to take '%.600s' from", source);
    else if (climbs_out(source))
        error_set(err, ERROR_BAD_PATH, "'%.600s' is outside the context", source);
    else if (!pathname_fold("/", source, pattern))
        error_set(err, ERROR_BAD_PATH, "a path is over %d bytes long", PATH_MAX - 1);
    else if (search_from(&search, "", pattern, err) < 0)
        return NULL;
    else if (json_length(matches) > 0 || strpbrk(source, "*?["))
        return TAKE(matches);
    else
        error_set(err, ERROR_BAD_PATH,
                  search.met_ignored ? "'%.600s' is left out of the context by .dockerignore"
                                     : "'%.600s' is not in the context",
                  source);
    return NULL;
}
