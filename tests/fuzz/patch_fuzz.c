/* What a patch reads: a guest's ignore rules and text, Git's index, and an imported baseline. */
#include <fnmatch.h>
#include <stdio.h>
#include <unistd.h>

#include "tests/fuzz/fuzz.h"
#include "vmm/base/memory.h"
#include "vmm/patch/git_index.h"
#include "vmm/patch/git_names.h"
#include "vmm/patch/line_diff.h"
#include "vmm/patch/patch.h"

enum {
    RULES,
    TEXTS,
    INDEX,
    BASELINE,
    KINDS
};

static int file;

void fuzz_set_up(void)
{
    file = memory_file();
}

/* A name and one glob of letters, "*" and "?" must give the same answer as libc does. */
static bool try_rules(struct input *input)
{
    const struct input given = take_text(input);
    SCOPED_FREE char *path = text_copy_n((const char *)given.data, given.size);
    SCOPED_FREE char *text = text_copy_n((const char *)input->data, input->size);
    SCOPED_IGNORE_RULES struct ignore_rules rules = {0};

    if (!tree_path_is_plain(path, given.size) || !*path)
        return false;
    (void)git_refuses_path(path, true);
    ignore_add(&rules, "", "", (const char *)input->data, input->size);
    const bool ignored = ignore_check(&rules, path, true);
    if (!strchr(path, '/') && strspn(text, "ab*?") == input->size)
        require(ignored == (fnmatch(text, path, 0) == 0));
    return true;
}

/* Applies hunks strictly: each line that they keep or remove must be the old text's next. */
UNTRACED static void apply(const struct buffer *old, const struct buffer *hunks, struct buffer *new)
{
    const char *const end = hunks->data + hunks->size;
    size_t used = 0;
    long line = 1;

    for (const char *at = hunks->data, *next; at < end; at = next) {
        next = (const char *)memchr(at, '\n', (size_t)(end - at)) + 1;
        const size_t size = (size_t)(next - at) - 1 - (*next == '\\');

        if (*at == '@') {
            char *rest;
            for (long first = strtol(at + 4, &rest, 10); line < first; line++) {
                const char *stop = memchr(old->data + used, '\n', old->size - used);
                buffer_append(new, old->data + used, (size_t)(stop + 1 - old->data) - used);
                used = (size_t)(stop + 1 - old->data);
            }
        }
        if (*at == ' ' || *at == '-') {
            require(size <= old->size - used && !memcmp(old->data + used, at + 1, size));
            used += size;
            line++;
        }
        if (*at == ' ' || *at == '+')
            buffer_append(new, at + 1, size);
    }
    buffer_append(new, old->data + used, old->size - used);
}

static bool try_texts(struct input *input)
{
    const struct input first = take_text(input);
    SCOPED_BUFFER struct buffer old = {0};
    SCOPED_BUFFER struct buffer new = {0};
    SCOPED_BUFFER struct buffer hunks = {0};
    SCOPED_BUFFER struct buffer applied = {0};
    int64_t budget = 0;

    buffer_append(&old, first.data, first.size);
    buffer_append(&new, input->data, input->size);
    buffer_append(&hunks, "", 0);
    line_diff(&old, &new, &budget, &hunks);
    apply(&old, &hunks, &applied);
    require(applied.size == new.size && !memcmp(applied.data, new.data, new.size));
    return true;
}

static void check_path(void *count, const char *path)
{
    require(strlen(path) < PATH_MAX);
    ++*(size_t *)count;
}

static bool try_index(struct input *input)
{
    size_t count = 0;
    struct git_index_reader reader = {SHA_DIGEST_LENGTH, check_path, .context = &count};

    return git_index_read(&reader, input->data, input->size) && count > 0;
}

/* The input is one copy's index, under a header that fits it. */
static bool try_baseline(struct input *input)
{
    struct copy_header header = {BASELINE_MAGIC, .index_size = input->size};
    SCOPED(patch_base_free) struct patch_base base = {0};
    SCOPED_BUFFER struct buffer bytes = {0};
    struct error err = {0};

    memcpy(header.checksum, sha256_of(input->data, input->size).bytes, SHA256_SIZE);
    buffer_append(&bytes, &header, sizeof(header));
    buffer_append(&bytes, input->data, input->size);
    fill_file(file, bytes.data, bytes.size);
    if (patch_base_open(&base, &(struct baseline){file, .size = bytes.size}, NULL, &err) < 0)
        return refused(&err, ERROR_NONE);
    for (size_t i = 0; i < base.files.count; i++) {
        const char *path = base.files.entries[i].path;

        require(*path != '/' && tree_path_is_plain(path, strlen(path)));
        require(i == 0 || tree_compare_paths(base.files.entries[i - 1].path, path) < 0);
    }
    return true;
}

bool fuzz_one(struct input *input)
{
    static bool (*const tries[])(struct input *) = {try_rules, try_texts, try_index, try_baseline};

    return tries[take8(input) % KINDS](input);
}

static void seed_record(uint8_t kind, const char *path, const char *extra)
{
    seed_number(0, 8);
    seed_number(strlen(extra), 8);
    seed_bytes(&(struct blob_id){0}, sizeof(struct blob_id));
    seed_number(strlen(path), 4);
    seed_number(strlen(extra), 4);
    seed_number(kind, 4);
    seed_bytes(path, strlen(path));
    seed_bytes(extra, strlen(extra));
}

#define SEED(kind, text) (seed_number(kind, 1), seed_bytes(text, sizeof(text) - 1))

void fuzz_seed(void)
{
    static const char stat_and_id[40 + SHA_DIGEST_LENGTH + 2];

    SEED(RULES, "a/b/c.o\0# c\n*.[!c-e]\r\n!/a/**/[[:alpha:]].o \n\\#/\n");
    seed_end();
    SEED(RULES, "abab\0a*?b");
    seed_end();
    SEED(TEXTS, "a\nb\nc\na\nb\nb\na\n\n\n\n\n\n\n\nz\0c\nb\na\nb\na\nc\n\n\n\n\n\n\n\ny\n");
    seed_end();
    SEED(INDEX, "DIRC\0\0\0\4\0\0\0\1");
    seed_bytes(stat_and_id, sizeof(stat_and_id));
    seed_bytes("\0a\0link\0\0\0\24", 11);
    seed_bytes(stat_and_id, 2 * (size_t)SHA_DIGEST_LENGTH);
    seed_end();
    seed_number(BASELINE, 1);
    seed_record(ENTRY_FOLDER, "task/a", "{\"exclude\": [\"x\"]}");
    seed_record(ENTRY_FILE, "b", "");
    seed_record(ENTRY_SYMLINK, "c/d", "../b");
    seed_end();
}
