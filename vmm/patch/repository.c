#include "vmm/patch/repository.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/patch/git_index.h"

/* About two million paths. */
#define INDEX_SIZE_MAX (256 * MIB)

void repository_close(struct repository *repository)
{
    json_release(&repository->facts);
    fd_close(&repository->git_folder);
}

/* Replaces `text`. Returns false for anything but a readable regular file within the limit. */
static bool read_file(int folder, const char *path, int flags, size_t limit, struct buffer *text)
{
    SCOPED_FD int found = openat(folder, path, O_PATH | O_CLOEXEC | flags);
    struct error ignored;
    struct stat info;

    text->size = 0;
    buffer_append(text, "", 0);
    if (found < 0 || fstat(found, &info) < 0 || !S_ISREG(info.st_mode))
        return false;
    SCOPED_FD int file = open(fd_path(found).text, O_RDONLY | O_CLOEXEC);
    return file >= 0 && buffer_read_fd(text, file, path, limit, &ignored) == 0;
}

/* Opens the folder that the file `name` names after `label`, or else `otherwise`. */
static int open_named(int folder, const char *name, const char *label, const char *otherwise)
{
    SCOPED_BUFFER struct buffer text = {0};

    if (read_file(folder, name, 0, PATH_MAX, &text) && !strncmp(text.data, label, strlen(label))) {
        text.data[strcspn(text.data, "\r\n")] = '\0';
        otherwise = text.data + strlen(label);
    }
    return openat(folder, otherwise, O_PATH | O_DIRECTORY | O_CLOEXEC);
}

/* In a submodule or a linked work tree, .git is a file that names the folder. */
static int open_git_folder(const char *top)
{
    SCOPED_FD int folder = open(*top ? top : "/", O_PATH | O_DIRECTORY | O_CLOEXEC);
    SCOPED_FD int git = open_named(folder, ".git", "gitdir: ", ".git");

    return faccessat(git, "HEAD", F_OK, 0) == 0 ? fd_take(&git) : -1;
}

static bool uses_sha256(int common)
{
    SCOPED_BUFFER struct buffer config = {0};

    if (!read_file(common, "config", 0, IGNORE_TEXT_MAX, &config))
        return false;
    for (char *rest = config.data, *line; (line = strsep(&rest, "\n"));) {
        if (fnmatch("objectformat*=*sha256*", line + strspn(line, " \t"), FNM_CASEFOLD) == 0)
            return true;
    }
    return false;
}

static void add_rule_file(json_object *list, const char *lead, const struct buffer *text)
{
    json_object *item = json_new_object();

    json_set_text(item, "lead", lead);
    json_set_text(item, "text", text->data);
    json_append(list, item);
}

/* Gathers the rules from `top` down to the folder at `prefix`. If they ignore that folder, it is no
 * part of the repository, and they would hide all of it: so none is returned. */
static json_object *read_outer_rules(int common, const char *top, const char *prefix)
{
    SCOPED_IGNORE_RULES struct ignore_rules rules = {0};
    SCOPED_JSON json_object *list = json_new_array();
    SCOPED_BUFFER struct buffer text = {0};

    if (read_file(common, "info/exclude", 0, IGNORE_TEXT_MAX, &text)) {
        ignore_add(&rules, "", "", text.data, text.size);
        add_rule_file(list, prefix, &text);
    }
    for (const char *lead = prefix; *lead; lead = strchr(lead, '/') + 1) {
        const size_t done = (size_t)(lead - prefix);
        SCOPED_FREE char *folder = text_copy_n(prefix, done ? done - 1 : 0);
        SCOPED_FREE char *next = text_copy_n(prefix, done + strcspn(lead, "/"));
        SCOPED_FREE char *path = text_format("%s/%s/" IGNORE_FILE, top, folder);

        if (read_file(AT_FDCWD, path, O_NOFOLLOW, IGNORE_TEXT_MAX, &text)) {
            ignore_add(&rules, folder, "", text.data, text.size);
            add_rule_file(list, lead, &text);
        }
        if (ignore_check(&rules, next, true) || rules.overwhelmed)
            return json_new_array();
    }
    return TAKE(list);
}

/* As Git does, the search stops at a mount point. It also stops at a third user's repository, which
 * Git would not trust. */
void repository_find(struct repository *repository, const char *folder)
{
    SCOPED_FREE char *top = text_copy(strcmp(folder, "/") ? folder : "");
    struct stat start;
    struct stat info;

    *repository = REPOSITORY_NONE;
    if (stat(folder, &start) < 0)
        return;
    for (char *slash; (repository->git_folder = open_git_folder(top)) < 0;) {
        if (!(slash = strrchr(top, '/')))
            return;
        *slash = '\0';
        if (stat(*top ? top : "/", &info) < 0 || info.st_dev != start.st_dev)
            return;
    }
    if (fstat(repository->git_folder, &info) < 0 ||
        (info.st_uid != geteuid() && info.st_uid != start.st_uid))
        return;
    const char *below = folder + strlen(top);
    below += *below == '/';
    SCOPED_FREE char *prefix = text_format("%s%s", below, *below ? "/" : "");
    SCOPED_FD int common = open_named(repository->git_folder, "commondir", "", ".");

    repository->facts = json_new_object();
    json_set_text(repository->facts, "prefix", prefix);
    json_set_flag(repository->facts, "sha256", uses_sha256(common));
    json_set(repository->facts, "rules", read_outer_rules(common, top, prefix));
}

void repository_note_own_rules(struct repository *repository, const char *folder)
{
    SCOPED_FREE char *path = text_format("%s/" IGNORE_FILE, folder);
    SCOPED_BUFFER struct buffer text = {0};

    if (read_file(AT_FDCWD, path, O_NOFOLLOW, IGNORE_TEXT_MAX, &text))
        json_set_text(repository->facts, "own_rules", text.data);
}

struct listing {
    const struct file_set *set;
    const char *folder;
    const char *prefix;
    bool *listed;
};

static void note_listed(void *context, const char *path)
{
    const struct listing *listing = context;
    const size_t length = strlen(listing->prefix);

    if (strncmp(path, listing->prefix, length) != 0)
        return;
    const struct file_entry *entry = file_set_child(listing->set, listing->folder, path + length);
    if (entry)
        listing->listed[entry - listing->set->entries] = true;
}

void repository_find_listed(const struct repository *repository, const struct file_set *set,
                            const char *folder, bool *listed)
{
    struct listing listing = {set, folder, json_get_text(repository->facts, "prefix"), listed};
    struct git_index_reader reader = {
        json_get_flag(repository->facts, "sha256") ? SHA256_SIZE : SHA_DIGEST_LENGTH, note_listed,
        .context = &listing};
    SCOPED_BUFFER struct buffer index = {0};

    if (!read_file(repository->git_folder, "index", 0, INDEX_SIZE_MAX, &index) ||
        !git_index_read(&reader, index.data, index.size) || !*reader.shared)
        return;
    SCOPED_FREE char *shared = text_format("sharedindex.%s", reader.shared);
    if (read_file(repository->git_folder, shared, 0, INDEX_SIZE_MAX, &index))
        git_index_read(&reader, index.data, index.size);
}

void repository_restart_rules(json_object *facts, const char *folder, struct ignore_rules *rules)
{
    json_object *list = json_get(facts, "rules", json_type_array);

    ignore_restart(rules, folder);
    for (size_t i = 0; i < json_length(list); i++) {
        const char *lead = json_get_text(json_object_array_get_idx(list, i), "lead");
        const char *text = json_get_text(json_object_array_get_idx(list, i), "text");

        if (lead && text)
            ignore_add(rules, folder, lead, text, strlen(text));
    }
}
