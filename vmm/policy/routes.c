/* Records how a policy's host paths resolve. They are resolved each time the policy loads, so
 * whoever can put a symbolic link along one controls what it grants next time. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/pathname.h"
#include "vmm/policy/fields.h"

struct trace {
    struct loader *loader;
    char at[PATH_MAX]; /* has no link in it */
    unsigned links;
};

static void follow(struct trace *trace, const char *path)
{
    char target[PATH_MAX];
    char next[PATH_MAX];

    if (*path == '/')
        snprintf(trace->at, sizeof(trace->at), "/");
    for (size_t length; *(path += strspn(path, "/")); path += length) {
        length = strcspn(path, "/");
        snprintf(target, sizeof(target), "%.*s", (int)length, path);
        if (!strcmp(target, ".."))
            json_append_text(trace->loader->routes, trace->at);
        if (!pathname_fold(trace->at, target, next))
            return;
        ssize_t size = readlink(next, target, sizeof(target) - 1);
        if (size > 0 && trace->links++ < MAXSYMLINKS) {
            target[size] = '\0';
            json_append_text(trace->loader->own_files, next);
            follow(trace, target);
        } else {
            memcpy(trace->at, next, sizeof(next));
        }
    }
}

void loader_trace(struct loader *loader, const char *path)
{
    struct trace trace = {.loader = loader};

    if (*path != '/' && !getcwd(trace.at, sizeof(trace.at)))
        return;
    follow(&trace, path);
    json_append_text(loader->routes, trace.at);
}

void loader_own_command(struct loader *loader, const struct item *item, const struct names *command)
{
    char resolved[PATH_MAX];

    /* Any word of the command may name a script, which a sandbox must not be able to replace. */
    for (size_t i = 0; i < command->count; i++) {
        const char *word = command->items[i];
        const char *path =
            *word == '/' ? word : loader_format(loader, "%s/%s", loader->folder, word);
        const bool is_program = i == 0 && strchr(word, '/');
        struct stat info;

        if (is_program && access(path, X_OK) < 0)
            faults_note(loader->faults, item->line, "%s cannot start %s: %s", item->name, word,
                        strerror(errno));
        if ((is_program || (stat(path, &info) == 0 && S_ISREG(info.st_mode))) &&
            pathname_resolve(path, resolved)) {
            json_append_text(loader->own_files, resolved);
            loader_trace(loader, path);
        }
    }
}
