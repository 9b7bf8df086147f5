/* A build's files on the host. Each is opened once, the policy decides on what was opened, and only
 * then is it read. builder.h declares this. */
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/copy/real_path.h"
#include "vmm/image/build/builder.h"

#define IGNORE_NAME ".dockerignore"

struct inputs {
    json_object *paths; /* for the policy */
    struct copy_path folder;
    struct copy_path file;
    struct error error; /* has a code if one was not opened. A denial is reported first. */
};

static void inputs_close(struct inputs *inputs)
{
    json_release(&inputs->paths);
    copy_path_close(&inputs->folder);
    copy_path_close(&inputs->file);
}

/* Whether the way to the file `name` enters `folder`, and does not leave it by "..". */
static bool is_named_within(const char *name, const char *folder)
{
    SCOPED_FREE char *way = text_format("%s%s", *name == '/' ? "" : "./", name);
    char real[PATH_MAX];

    for (char *slash; (slash = strrchr(way, '/')) && strcmp(slash, "/..") != 0;) {
        *slash = '\0';
        if (*way && pathname_resolve(way, real) && pathname_is_within(real, folder))
            return true;
    }
    return false;
}

/* A Dockerfile in the context is as hostile as the rest. As a link to a file of the host, it would
 * get that file quoted in a syntax error. */
static int open_input(const struct build_request *request, struct inputs *inputs,
                      struct copy_path *input, const char *name, struct error *err)
{
    char path[PATH_MAX];
    char folder[PATH_MAX];
    struct error failure;
    const bool is_in_context = input == &inputs->file && inputs->folder.fd >= 0 &&
                               copy_path_real(&inputs->folder, folder) &&
                               is_named_within(name, folder);
    const int status = input == &inputs->file && !request->sandbox.policy && !is_in_context
                           ? copy_path_open_input(input, name, "/", &failure)
                           : copy_path_open_stored_input(input, name, "/", &failure);

    if (!(status < 0 ? pathname_resolve(name, path) : copy_path_real(input, path)))
        return fail_errno(err, "cannot tell where %s leads", name);
    if (is_in_context && !pathname_is_within(path, folder))
        error_set(&inputs->error, ERROR_BAD_PATH,
                  "a link leads %.600s out of the context. To use that file, give -f its own path",
                  name);
    else if (status < 0 && !inputs->error.code)
        inputs->error = failure;
    if (!(input == &inputs->file ? request->file_is_shipped : request->context_is_shipped))
        json_append_text(inputs->paths, path);
    return 0;
}

static int find_dockerfile(struct builder *builder, struct buffer *text, struct error *err)
{
    static const char *const names[] = {"Dockerfile", "Containerfile", "dockerfile"};

    for (size_t i = 0; builder->context.folder >= 0 && i < ARRAY_LEN(names); i++) {
        const int found = context_read(&builder->context, names[i], DOCKERFILE_SIZE_MAX, text, err);

        if (found != 0) {
            builder->file_name = text_copy(names[i]);
            return MIN(found, 0);
        }
    }
    return fail(err, ERROR_BAD_USAGE, "%s has no Dockerfile or Containerfile: name one with -f",
                builder->request->context ?: "the build");
}

static int read_dockerfile(struct builder *builder, const struct inputs *inputs, struct error *err)
{
    const char *name = builder->request->file;
    SCOPED_BUFFER struct buffer text = {0};

    /* What came through a pipe has just been written to this file. */
    if (inputs->file.fd >= 0)
        lseek(inputs->file.fd, 0, SEEK_SET);
    if (name)
        builder->file_name = text_copy(inputs->file.fd < 0 ? "standard input" : name);
    if ((name ? buffer_read_fd(&text, MAX(inputs->file.fd, STDIN_FILENO), builder->file_name,
                               DOCKERFILE_SIZE_MAX, err)
              : find_dockerfile(builder, &text, err)) < 0)
        return -1;
    builder->file_hash = sha256_of(text.data, text.size);
    builder->file = &builder->parsed;
    if (dockerfile_parse(&builder->parsed, text.data ?: "", text.size, err) < 0)
        return fail_within(err, "%s", builder->file_name);
    return 0;
}

/* The Dockerfile's own rules are beside it, and may be outside the context. */
static int read_own_rules(const struct builder *builder, const struct inputs *inputs,
                          struct buffer *text, struct error *err)
{
    SCOPED(build_context_close) struct build_context beside = BUILD_CONTEXT_NONE;
    char path[PATH_MAX];

    if (!builder->file_name || (builder->request->file && !copy_path_real(&inputs->file, path)))
        return 0;
    SCOPED_FREE char *name = text_format(
        "%s" IGNORE_NAME, builder->request->file ? pathname_last(path) : builder->file_name);
    if (!builder->request->file)
        return context_read(&builder->context, name, DOCKERIGNORE_SIZE_MAX, text, err);
    path[pathname_last(path) - path] = '\0';
    beside.folder = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    return beside.folder < 0 ? 0 : context_read(&beside, name, DOCKERIGNORE_SIZE_MAX, text, err);
}

static int read_rules(struct builder *builder, const struct inputs *inputs, struct error *err)
{
    const bool is_stdin = builder->request->file && inputs->file.fd < 0;
    SCOPED_BUFFER struct buffer text = {0};
    int found = is_stdin ? 0 : read_own_rules(builder, inputs, &text, err);

    if (found == 0)
        found = context_read(&builder->context, IGNORE_NAME, DOCKERIGNORE_SIZE_MAX, &text, err);
    if (found < 0)
        return -1;
    if (dockerignore_parse(&builder->context.ignore, text.data ?: "", text.size, err) < 0)
        return fail_within(err, IGNORE_NAME);
    return 0;
}

int build_open_inputs(struct builder *builder, struct error *err)
{
    const struct build_request *request = builder->request;
    const bool has_file = !request->steps && request->file && strcmp(request->file, "-") != 0;
    SCOPED(inputs_close)
    struct inputs inputs = {json_new_array(), COPY_PATH_NONE, .file = COPY_PATH_NONE};

    if ((request->context &&
         open_input(request, &inputs, &inputs.folder, request->context, err) < 0) ||
        (has_file && open_input(request, &inputs, &inputs.file, request->file, err) < 0) ||
        build_admit(builder, inputs.paths, err) < 0)
        return -1;
    if (inputs.error.code) {
        *err = inputs.error;
        return -1;
    }
    if (request->context && !copy_path_is_folder(&inputs.folder))
        return fail(err, ERROR_BAD_PATH,
                    "the context %s is not a folder. To name a Dockerfile, use -f",
                    request->context);
    builder->context.folder = fd_take(&inputs.folder.fd);
    builder->file = request->steps;
    if (!request->steps && read_dockerfile(builder, &inputs, err) < 0)
        return -1;
    return request->context ? read_rules(builder, &inputs, err) : 0;
}
