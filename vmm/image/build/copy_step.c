/*
 * COPY, ADD, WORKDIR and the sources of bind mounts. The host only gathers files from the context.
 * The converter places them: vmm/image/convert/copy.h has the request that it gets.
 */
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/image/build/builder.h"
#include "vmm/image/build/dockerfile_check.h"
#include "vmm/image/build/packer.h"
#include "vmm/image/store.h"

#define HEREDOC_MODE 0644
#define DOWNLOAD_MODE 0600

struct copy {
    struct step *step;
    json_object *request;
    /* What the host packs: {name}, and one of `context` (a path), `content` and `url`. */
    json_object *packed;
    const struct image *source;
    int archive;
    bool downloads;
    uint64_t match_steps;
    struct sha256_digest stamp; /* as in struct packer, from when the files were hashed */
};

static void copy_free(struct copy *copy)
{
    json_release(&copy->request);
    json_release(&copy->packed);
}
#define SCOPED_COPY SCOPED(copy_free)

static struct copy copy_new(struct step *step, const char *destination, bool is_folder)
{
    struct copy copy = {step, json_new_object(), json_new_array(), .archive = -1};

    json_set(copy.request, "sources", json_new_array());
    json_set_text(copy.request, "destination", destination);
    json_set_flag(copy.request, "into_folder", is_folder);
    return copy;
}

static json_object *add_source(struct copy *copy, const char *kind, const char *path)
{
    json_object *source = json_new_object();

    json_set_text(source, "kind", kind);
    json_set_text(source, "path", path);
    json_append(json_get(copy->request, "sources", json_type_array), source);
    return source;
}

static void add_packed(struct copy *copy, const char *name, const char *key, const char *value,
                       bool unpacks)
{
    SCOPED_FREE char *path = text_format("%zu/%s", json_length(copy->packed), name);
    json_object *packed = json_new_object();

    json_set_flag(add_source(copy, "packed", path), "unpack", unpacks);
    json_set_text(packed, "name", path);
    json_set_text(packed, key, value);
    json_append(copy->packed, packed);
}

static bool is_file_name(const char *name)
{
    return *name && !strchr(name, '/') && tree_path_is_plain(name, strlen(name));
}

static int add_from_context(struct copy *copy, const char *source, bool unpacks, struct error *err)
{
    SCOPED_JSON json_object *paths =
        context_match(&copy->step->builder->context, source, &copy->match_steps, err);

    if (!paths)
        return -1;
    if (json_length(copy->packed) + json_length(paths) > CONTEXT_MATCHES_MAX)
        return fail(err, ERROR_TOO_LARGE, "there are more than %d sources", CONTEXT_MATCHES_MAX);
    for (size_t i = 0; i < json_length(paths); i++) {
        const char *path = json_text(json_object_array_get_idx(paths, i));

        add_packed(copy, path[1] ? pathname_last(path) : "context", "context", path, unpacks);
    }
    return 0;
}

static int add_heredoc(struct copy *copy, json_object *heredoc, struct error *err)
{
    const char *name = json_get_text(heredoc, "name");
    const char *written = json_get_text(heredoc, "content");
    SCOPED_FREE char *content = json_get_flag(heredoc, "expands")
                                    ? expand_document(&copy->step->expander, written, err)
                                    : text_copy(written);

    if (!content)
        return -1;
    if (!is_file_name(name))
        return fail(err, ERROR_BAD_PATH, "'%.200s' cannot be the name of a file", name);
    add_packed(copy, name, "content", content, false);
    return 0;
}

static int add_url(struct copy *copy, const char *url, struct error *err)
{
    const char *host = strstr(url, "://") + strlen("://");
    const char *start = host + strcspn(host, "/?#");
    SCOPED_FREE char *path = text_copy_n(start, strcspn(start, "?#"));
    const bool has_name = is_file_name(pathname_last(path));

    if (!has_name && json_get_flag(copy->request, "into_folder"))
        return fail(err, ERROR_BAD_USAGE, "%.200s names no file, so the destination must", url);
    copy->downloads = true;
    add_packed(copy, has_name ? pathname_last(path) : "download", "url", url,
               json_get_flag(copy->step->flags, "unpack"));
    return 0;
}

static int add_word(struct copy *copy, const char *word, struct error *err)
{
    const struct step *step = copy->step;
    const enum instruction_kind kind = step->instruction->kind;
    json_object *heredoc = instruction_heredoc(step->instruction, word);
    const bool unpacks = json_get(step->flags, "unpack", json_type_boolean)
                             ? json_get_flag(step->flags, "unpack")
                             : kind == INSTRUCTION_ADD;

    if (heredoc)
        return add_heredoc(copy, heredoc, err);
    SCOPED_FREE char *source = expand_word(&step->expander, word, err);
    if (!source || source_check(kind, source, err) < 0)
        return -1;
    if (source_is_url(source))
        return add_url(copy, source, err);
    if (json_get_text(step->flags, "checksum"))
        return fail(err, ERROR_BAD_USAGE, "--checksum is only for a URL");
    if (!copy->source && copy->archive < 0)
        return add_from_context(copy, source, unpacks, err);
    json_set_flag(add_source(copy, copy->source ? "image" : "archive", source), "unpack", unpacks);
    return 0;
}

static int pack_content(struct packer *packer, const char *name, const char *content,
                        struct error *err)
{
    SCOPED_FD int file = image_store_scratch(err);

    if (file < 0)
        return -1;
    if (fd_write_all(file, content, strlen(content)) < 0)
        return fail_errno(err, "cannot write to the image store");
    return packer_add_file(packer, name, file, HEREDOC_MODE, err);
}

/* A URL and a here-document are known by their text, so they are only packed, and not hashed. */
static int pack(struct copy *copy, struct packer *packer, struct error *err)
{
    for (size_t i = 0; i < json_length(copy->packed); i++) {
        json_object *packed = json_object_array_get_idx(copy->packed, i);
        const char *name = json_get_text(packed, "name");
        const char *path = json_get_text(packed, "context");
        const char *url = json_get_text(packed, "url");

        if (path && packer_add_context(packer, name, &copy->step->builder->context, path, err) < 0)
            return -1;
        if (path || packer->output < 0)
            continue;
        SCOPED_FD int file =
            url ? download(copy->step, url, json_get_text(copy->request, "checksum"), err) : -1;
        if (url ? file < 0 || packer_add_file(packer, name, file, DOWNLOAD_MODE, err) < 0
                : pack_content(packer, name, json_get_text(packed, "content"), err) < 0)
            return -1;
    }
    return packer_finish(packer, err);
}

static struct packer *packer_for(const struct copy *copy, int output)
{
    const struct build_request *request = copy->step->builder->request;

    return packer_new(output, request->sandbox.cancel, request->image.max_size);
}

/* Returns all that decides what the copy adds. */
static json_object *describe(struct copy *copy, struct error *err)
{
    SCOPED_PACKER struct packer *packer = packer_for(copy, -1);

    if ((copy->archive >= 0 && packer_add_file(packer, "0/archive", copy->archive, 0, err) < 0) ||
        pack(copy, packer, err) < 0)
        return NULL;
    json_object *work = json_new_array();
    copy->stamp = sha256_end(&packer->stamp);
    json_append(work, json_copy(copy->request));
    json_append(work, json_object_get(copy->packed));
    json_append_text(work, sha256_end(&packer->content).hex);
    json_append_text(work, copy->source ? copy->source->digest : NULL);
    return work;
}

/* `key` is NULL to cache nothing. Returns 0, or 1 if the files had changed since they were hashed,
 * in which case nothing is cached either. */
static int carry_out(struct copy *copy, const struct sha256_digest *key, struct image *image,
                     struct error *err)
{
    const bool packs = json_length(copy->packed) > 0;
    SCOPED_FD int tar = packs ? image_store_scratch(err) : -1;
    SCOPED_PACKER struct packer *packer = packer_for(copy, tar);

    if (packs && (tar < 0 || pack(copy, packer, err) < 0))
        return -1;
    const bool has_changed = strcmp(sha256_end(&packer->stamp).hex, copy->stamp.hex) != 0;
    struct image_step layer = {.input = packs ? tar : copy->archive,
                               .copy = copy->request,
                               .source =
                                   copy->source && copy->source->root >= 0 ? copy->source : NULL,
                               .cache_key = key && !has_changed ? key->hex : NULL};
    json_set_int(copy->request, "time", time(NULL));
    return step_apply(copy->step, &layer, image, err) < 0 ? -1 : has_changed;
}

static int add_layer(struct copy *copy, struct error *err)
{
    struct image *image = &copy->step->stage->image;
    SCOPED_JSON json_object *work = describe(copy, err);

    if (!work)
        return -1;
    const struct requested_egress *grant = &copy->step->builder->request->sandbox.requested_egress;
    struct sha256_digest key = step_key(copy->step, image, work);
    const int found = copy->downloads ? step_find_with_grant(copy->step, &key, grant, image, err)
                                      : step_find(copy->step, &key, image, err);
    if (copy->downloads)
        key = step_key_with_grant(&key, grant, false);
    copy->step->is_cached = found > 0;
    return found < 0 || (found == 0 && carry_out(copy, &key, image, err) < 0) ? -1 : 0;
}

static int open_source(struct copy *copy, const char *from, struct error *err)
{
    copy->source = from ? stage_open_source(copy->step, from, err) : NULL;
    return from && !copy->source ? -1 : 0;
}

int copy_step(struct step *step, struct error *err)
{
    static const char *const passed[] = {"chown", "chmod", "checksum"};
    const size_t count = json_length(step->instruction->words) - 1;
    SCOPED_FREE char *written =
        expand_word(&step->expander, instruction_word(step->instruction, count), err);
    char destination[PATH_MAX];

    if (!written)
        return -1;
    if (!pathname_fold(stage_settings_workdir(&step->stage->settings), written, destination))
        return fail(err, ERROR_BAD_PATH, "the destination is over %d bytes long", PATH_MAX - 1);
    SCOPED_COPY struct copy copy =
        copy_new(step, destination, !is_file_name(pathname_last(written)));
    for (size_t i = 0; i < ARRAY_LEN(passed); i++)
        json_set_text(copy.request, passed[i], json_get_text(step->flags, passed[i]));
    copy.archive = step->instruction->archive;
    if (open_source(&copy, json_get_text(step->flags, "from"), err) < 0)
        return -1;
    for (size_t i = 0; i < count; i++) {
        if (add_word(&copy, instruction_word(step->instruction, i), err) < 0)
            return -1;
    }
    return add_layer(&copy, err);
}

int copy_step_make_workdir(struct step *step, struct error *err)
{
    const struct stage_settings *settings = &step->stage->settings;
    const char *user = json_get_text(stage_settings_config(settings), "User");
    SCOPED_COPY struct copy copy = copy_new(step, stage_settings_workdir(settings), true);

    json_set_text(copy.request, "chown", user && *user ? user : NULL);
    json_set_flag(copy.request, "makes_folder", true);
    return add_layer(&copy, err);
}

/* A mount's source is one path, and has no wildcards. */
static int add_mount_source(struct copy *copy, json_object *mount, struct error *err)
{
    SCOPED_BUFFER struct buffer pattern = {0};

    for (const char *at = json_get_text(mount, "source") ?: "/"; *at; at++)
        buffer_printf(&pattern, strchr("*?[\\", *at) ? "\\%c" : "%c", *at);
    if (open_source(copy, json_get_text(mount, "from"), err) < 0)
        return -1;
    if (!copy->source)
        return add_from_context(copy, pattern.data, false, err);
    add_source(copy, "image", pattern.data);
    return 0;
}

json_object *copy_step_describe_mount(struct step *step, json_object *mount, struct error *err)
{
    SCOPED_COPY struct copy copy = copy_new(step, "/", false);
    json_object *work = add_mount_source(&copy, mount, err) < 0 ? NULL : describe(&copy, err);

    json_set_text(mount, "stamp", copy.stamp.hex);
    return work;
}

int copy_step_add_mount(struct step *step, json_object *mount, const char *path,
                        struct image *image, struct error *err)
{
    SCOPED_COPY struct copy copy = copy_new(step, path, false);

    memcpy(copy.stamp.hex, json_get_text(mount, "stamp"), sizeof(copy.stamp.hex));
    return add_mount_source(&copy, mount, err) < 0 ? -1 : carry_out(&copy, NULL, image, err);
}
