/* The direct functions, as in sha256.c. */
#define OPENSSL_API_COMPAT 10101

#include "vmm/patch/file_set.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/room.h"

#define CHUNK_SIZE (64 * KIB)

void file_entry_free(struct file_entry *entry)
{
    free(entry->path);
    free(entry->target);
    json_release(&entry->note);
}

void file_set_free(struct file_set *set)
{
    for (size_t i = 0; i < set->count; i++)
        file_entry_free(&set->entries[i]);
    free(set->entries);
    *set = (struct file_set){.fd = -1};
}

struct file_entry *file_set_add(struct file_set *set, const struct file_entry *entry)
{
    if (set->count == set->capacity) {
        set->capacity = 2 * set->capacity + 1;
        set->entries = memory_resize(set->entries, set->capacity, sizeof(*set->entries));
    }
    set->entries[set->count] = *entry;
    return &set->entries[set->count++];
}

static int compare_to_entry(const void *path, const void *entry)
{
    return tree_compare_paths(path, ((const struct file_entry *)entry)->path);
}

struct file_entry *file_set_find(const struct file_set *set, const char *path)
{
    if (set->count == 0)
        return NULL;
    return bsearch(path, set->entries, set->count, sizeof(*set->entries), compare_to_entry);
}

struct file_entry *file_set_child(const struct file_set *set, const char *folder, const char *name)
{
    SCOPED_FREE char *path = text_format("%s%s%s", folder, *folder ? "/" : "", name);

    return file_set_find(set, path);
}

static void hash_add(struct blob_hash *hash, const void *data, size_t size)
{
    SHA1_Update(&hash->sha1, data, size);
    if (hash->with_sha256)
        sha256_add(&hash->sha256, data, size);
}

/* Git hashes "blob SIZE", a NUL, and the content. */
static void hash_begin(struct blob_hash *hash, uint64_t size, bool with_sha256)
{
    char header[32];

    hash->with_sha256 = with_sha256;
    SHA1_Init(&hash->sha1);
    sha256_begin(&hash->sha256);
    hash_add(hash, header, (size_t)snprintf(header, sizeof(header), "blob %" PRIu64, size) + 1);
}

static struct blob_id hash_end(struct blob_hash *hash)
{
    struct blob_id id = {0};

    SHA1_Final(id.sha1, &hash->sha1);
    if (hash->with_sha256)
        memcpy(id.sha256, sha256_end(&hash->sha256).bytes, sizeof(id.sha256));
    return id;
}

static struct blob_id id_of(const char *data, size_t size, bool with_sha256)
{
    struct blob_hash hash;

    hash_begin(&hash, size, with_sha256);
    hash_add(&hash, data, size);
    return hash_end(&hash);
}

int file_set_read(const struct file_set *set, const struct file_entry *entry,
                  struct buffer *content, struct error *err)
{
    buffer_free(content);
    if (entry->kind == ENTRY_SYMLINK) {
        buffer_append(content, entry->target, strlen(entry->target));
        return 0;
    }
    *content = (struct buffer){memory_new(entry->size + 1, 1), entry->size, entry->size + 1};
    if (fd_read_at(set->fd, content->data, entry->size, entry->offset) < 0)
        return fail_errno(err, "cannot read the copy of %s", entry->path);
    const struct blob_id id = id_of(content->data, content->size, false);
    if (memcmp(id.sha1, entry->id.sha1, sizeof(id.sha1)) != 0)
        return fail(err, ERROR_HOST_ERROR, "the state folder's copy of %s is damaged", entry->path);
    return 0;
}

int file_set_add_rules(const struct file_set *set, const char *folder, struct ignore_rules *rules,
                       struct error *err)
{
    const struct file_entry *file = file_set_child(set, folder, IGNORE_FILE);
    SCOPED_BUFFER struct buffer text = {0};

    if (!file || file->kind != ENTRY_FILE)
        return 0;
    rules->overwhelmed |= file->size > IGNORE_TEXT_MAX;
    if (rules->overwhelmed || !file->stored)
        return 0;
    if (file_set_read(set, file, &text, err) < 0)
        return -1;
    ignore_add(rules, folder, "", text.data, text.size);
    return 0;
}

int file_set_check_rules(const struct ignore_rules *rules, struct error *err)
{
    if (rules->overwhelmed)
        return fail(err, ERROR_TOO_COMPLEX,
                    "its .gitignore rules are over 4M, or take too long to match");
    return 0;
}

static struct file_entry *open_entry(const struct file_collector *collector)
{
    return &collector->set->entries[collector->set->count - 1];
}

/* Zeros become holes, and the file's size is set at the end of each entry. */
static int store(struct file_collector *collector, const void *data, uint64_t size, uint64_t at,
                 struct error *err)
{
    if (sparse_write(&collector->writer, data, size, collector->end + at, CHUNK_SIZE) < 0)
        return fail_state_write(err, "cannot keep the files for a patch");
    return 0;
}

static int collect_begin(struct tree_sink *sink, const struct tree_entry *entry, struct error *err)
{
    struct file_collector *collector = CONTAINER_OF(sink, struct file_collector, sink);
    const bool is_git = !strcasecmp(entry->name, ".git");

    (void)err;
    if (collector->git_depth == 0)
        file_set_add(collector->set, &(struct file_entry){.path = text_copy(entry->path),
                                                          .kind = is_git ? ENTRY_GIT : entry->kind,
                                                          .executable = entry->mode & S_IXUSR});
    collector->git_depth += collector->git_depth > 0 || is_git;
    collector->expected = entry->size;
    collector->small.size = 0;
    collector->is_large = false;
    buffer_append(&collector->small, "", 0);
    return 0;
}

static int add_to_large(struct file_collector *collector, const void *data, size_t size,
                        uint64_t at, struct error *err)
{
    hash_add(&collector->hash, data, size);
    return collector->before ? store(collector, data, size, at, err) : 0;
}

/* The id begins with the size. So a small file is held until its real size is known, and for a
 * large one the size that was announced must do. */
static int add_data(struct file_collector *collector, const void *data, size_t size,
                    struct error *err)
{
    struct file_entry *file = open_entry(collector);
    struct buffer *small = &collector->small;

    file->size += size;
    if (file->size <= TEXT_SIZE_MAX) {
        buffer_append(small, data, size);
        return 0;
    }
    if (!collector->is_large) {
        collector->is_large = true;
        hash_begin(&collector->hash, collector->expected, collector->with_sha256);
        if (add_to_large(collector, small->data, small->size, 0, err) < 0)
            return -1;
    }
    return add_to_large(collector, data, size, file->size - size, err);
}

static int collect_data(struct tree_sink *sink, const void *data, uint64_t size, struct error *err)
{
    static char zeros[CHUNK_SIZE];
    struct file_collector *collector = CONTAINER_OF(sink, struct file_collector, sink);

    if (collector->git_depth > 0)
        return 0;
    if (data)
        return add_data(collector, data, size, err);
    for (uint64_t done = 0; done < size; done += sizeof(zeros)) {
        if (add_data(collector, zeros, MIN(size - done, sizeof(zeros)), err) < 0)
            return -1;
    }
    return 0;
}

static bool wants_content(const struct file_collector *collector, const struct file_entry *file,
                          const char *name)
{
    if (!strcmp(name, IGNORE_FILE) && file->size <= IGNORE_TEXT_MAX)
        return true;
    if (!collector->before)
        return !collector->is_large && collector->end + file->size <= collector->end_max &&
               !memchr(collector->small.data, '\0', file->size);
    const struct file_entry *old = file_set_find(collector->before, file->path);
    return !old || old->kind != ENTRY_FILE ||
           memcmp(old->id.sha1, file->id.sha1, sizeof(old->id.sha1)) != 0;
}

static int end_file(struct file_collector *collector, const char *name, struct error *err)
{
    struct file_entry *file = open_entry(collector);
    const struct buffer *small = &collector->small;

    if (collector->is_large && file->size != collector->expected) {
        /* Its id is unknown. A copy in goes on, and no patch will touch the file. */
        file->kind = ENTRY_SPECIAL;
        return collector->before
                   ? fail(err, ERROR_CONFLICT, "%s changed while it was read", file->path)
                   : 0;
    }
    file->id = collector->is_large ? hash_end(&collector->hash)
                                   : id_of(small->data, small->size, collector->with_sha256);
    file->stored = wants_content(collector, file, name);
    if (file->stored && !collector->is_large &&
        store(collector, small->data, small->size, 0, err) < 0)
        return -1;
    if (!file->stored && !(collector->is_large && collector->before))
        return 0;
    file->offset = collector->end;
    collector->end += file->stored ? file->size : 0;
    if (ftruncate(collector->set->fd, (off_t)collector->end) < 0)
        return fail_state_write(err, "cannot keep the files for a patch");
    return 0;
}

/* A hard link is a second file with the same content. That is read again if the first was in a
 * .git. */
static int end_hard_link(struct file_collector *collector, const struct tree_entry *entry,
                         struct error *err)
{
    const struct file_entry *first = file_set_find(collector->set, entry->target);
    struct file_entry *file = open_entry(collector);
    char chunk[CHUNK_SIZE];

    if (first) {
        char *path = file->path;
        *file = *first;
        file->path = path;
        return 0;
    }
    SCOPED_FD int fd =
        openat(collector->root, entry->path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    file->kind = ENTRY_FILE;
    for (ssize_t count; file->size < entry->size && (count = read(fd, chunk, sizeof(chunk)));) {
        if (count < 0)
            return fail_errno(err, "cannot read %s", entry->path);
        if (add_data(collector, chunk, (size_t)count, err) < 0)
            return -1;
    }
    return end_file(collector, entry->name, err);
}

static int collect_end(struct tree_sink *sink, const struct tree_entry *entry, struct error *err)
{
    struct file_collector *collector = CONTAINER_OF(sink, struct file_collector, sink);

    if (collector->git_depth > 0) {
        collector->git_depth--;
        return 0;
    }
    if (entry->kind == ENTRY_SYMLINK) {
        struct file_entry *link = open_entry(collector);

        link->target = text_copy(entry->target);
        link->size = strlen(link->target);
        link->id = id_of(link->target, link->size, collector->with_sha256);
        link->executable = false;
    }
    if (entry->kind == ENTRY_HARD_LINK)
        return end_hard_link(collector, entry, err);
    return entry->kind == ENTRY_FILE ? end_file(collector, entry->name, err) : 0;
}

struct tree_sink *file_collector_sink(struct file_collector *collector)
{
    collector->writer.fd = collector->set->fd;
    collector->sink = (struct tree_sink){collect_begin, collect_data, collect_end};
    return &collector->sink;
}
