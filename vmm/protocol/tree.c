/* What the sources of trees have in common. */
#include "vmm/protocol/tree.h"

#include <fnmatch.h>
#include <search.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/memory.h"

static bool glob_matches(const char *given, const struct tree_entry *entry)
{
    char text[PATH_MAX];
    size_t length = strlen(given);

    if (length == 0 || length >= sizeof(text))
        return false;
    memcpy(text, given, length + 1);
    if (text[length - 1] == '/') {
        if (entry->kind != ENTRY_FOLDER)
            return false;
        text[length - 1] = '\0';
    }
    if (!strchr(text, '/'))
        return fnmatch(text, entry->name, 0) == 0;

    const char *glob = text + (text[0] == '/' ? 1 : !strncmp(text, "./", 2) ? 2 : 0);
    return fnmatch(glob, entry->path, 0) == 0 ||
           (!strncmp(glob, "**/", 3) && fnmatch(glob + 3, entry->path, 0) == 0);
}

bool tree_excludes(const struct tree_filter *filter, const struct tree_entry *entry)
{
    for (const char *const *glob = filter->exclude; *entry->path && glob && *glob; glob++) {
        if (glob_matches(*glob, entry))
            return true;
    }
    return false;
}

static int rank(char byte)
{
    return byte == '\0' ? -1 : byte == '/' ? 0 : (unsigned char)byte;
}

int tree_compare_paths(const char *left, const char *right)
{
    while (*left && *left == *right) {
        left++;
        right++;
    }
    return rank(*left) - rank(*right);
}

const char *tree_path_below(const char *path, const char *folder)
{
    const size_t length = strlen(folder);

    if (length == 0)
        return path;
    if (strncmp(path, folder, length) != 0 || (path[length] && path[length] != '/'))
        return NULL;
    return path + length + (path[length] == '/');
}

bool tree_path_is_plain(const char *path, size_t size)
{
    if (size >= PATH_MAX || memchr(path, '\0', size))
        return false;
    for (size_t start = 0, end; size > 0 && start <= size; start = end + 1) {
        const char *slash = memchr(path + start, '/', size - start);

        end = slash ? (size_t)(slash - path) : size;
        if (end - start <= 2 && !memcmp(path + start, "..", end - start))
            return false;
    }
    return true;
}

const char *tree_path_enter(struct tree_path *path, const char *name, struct error *err)
{
    size_t length = strlen(name);

    if (path->depth == TREE_DEPTH_MAX || path->length + length + 2 > sizeof(path->text)) {
        error_set(err, ERROR_TOO_LARGE, "a path is over the limit of %d folders or %d bytes",
                  TREE_DEPTH_MAX, PATH_MAX - 1);
        return NULL;
    }
    if (path->depth++ > 0)
        path->text[path->length++] = '/';
    const char *copy = memcpy(path->text + path->length, name, length + 1);
    path->length += length;
    return copy;
}

void tree_path_leave(struct tree_path *path)
{
    const char *slash = memrchr(path->text, '/', path->length);

    path->length = slash ? (size_t)(slash - path->text) : 0;
    path->text[path->length] = '\0';
    path->depth--;
}

static int is_child(const struct dirent *entry)
{
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

static int by_name(const struct dirent **left, const struct dirent **right)
{
    return strcmp((*left)->d_name, (*right)->d_name);
}

int tree_list(int folder, struct tree_listing *listing)
{
    listing->count = scandirat(folder, ".", &listing->entries, is_child, by_name);
    return listing->count < 0 ? -1 : 0;
}

void tree_listing_free(struct tree_listing *listing)
{
    for (int i = 0; i < listing->count; i++)
        free(listing->entries[i]);
    free(listing->entries);
    *listing = (struct tree_listing){0};
}

bool tree_is_empty(int folder)
{
    SCOPED(tree_listing_free) struct tree_listing listing = {0};

    return tree_list(folder, &listing) == 0 && listing.count == 0;
}

struct linked_file {
    dev_t device;
    ino_t inode;
    char path[];
};

static int by_identity(const void *first, const void *second)
{
    const struct linked_file *left = first;
    const struct linked_file *right = second;

    if (left->device != right->device)
        return left->device < right->device ? -1 : 1;
    return left->inode < right->inode ? -1 : left->inode > right->inode;
}

void tree_links_find(void **seen, const struct stat *info, const char *path, const char **first)
{
    *first = NULL;
    if (!S_ISREG(info->st_mode) || info->st_nlink < 2)
        return;

    size_t size = strlen(path) + 1;
    struct linked_file *file = memory_new(1, sizeof(*file) + size);
    file->device = info->st_dev;
    file->inode = info->st_ino;
    memcpy(file->path, path, size);

    struct linked_file **found = tsearch(file, seen, by_identity);
    memory_require(found);
    if (*found == file)
        return;
    free(file);
    *first = (*found)->path;
}

void tree_links_free(void **seen)
{
    tdestroy(TAKE(*seen), free);
}
