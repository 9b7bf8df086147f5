#include "vmm/mcp/arguments.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/base64.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/copy/collisions.h"
#include "vmm/mcp/parameters.h"

/* The longest single argument that Linux accepts. */
#define CODE_MAX (128 * KIB - 1)
#define FILE_MODE 0644

#define fail_argument(err, ...) fail(err, ERROR_BAD_ARGUMENTS, __VA_ARGS__)

/* Checks the arguments' names and types. Null is accepted, since models write it to omit one. */
static int check_names(const struct mcp_call *call, struct error *err)
{
    json_object_object_foreach (call->arguments, name, value) {
        json_type type;
        if (!mcp_parameters_find(call->settings, call->target.kind, name, &type))
            return fail_argument(err, "this tool has no argument \"%.80s\"", name);
        if (value && type != json_type_null && !json_object_is_type(value, type))
            return fail_argument(err, "\"%s\" must be of the type %s", name,
                                 type == json_type_int ? "integer" : json_type_to_name(type));
    }
    return 0;
}

/* A relative path starts at the policy's first folder, since clients start servers anywhere. */
static int host_path(const struct names *folders, const char *given, char path[PATH_MAX],
                     struct error *err)
{
    const bool is_relative = given && *given != '/' && folders->count > 0;

    if (!given || !*given)
        return fail_argument(err, "a path must be a string that is not empty");
    if (snprintf(path, PATH_MAX, "%s%s%s", is_relative ? folders->items[0] : "",
                 is_relative ? "/" : "", given) >= PATH_MAX)
        return fail_argument(err, "a path is over %d bytes long", PATH_MAX - 1);
    return 0;
}

/* Keeps a copy path that could not be opened, and defers the error. The policy still checks the
 * path first, so that a denial reveals nothing about the host's files. */
static void keep_unopened(struct mcp_arguments *parsed, struct copy_path *copy_path,
                          const char *host, const char *guest)
{
    parsed->request.unopened = &parsed->unopened;
    *copy_path = (struct copy_path){text_copy(host), text_copy(guest), .fd = -1};
}

static int add_input(struct mcp_arguments *parsed, json_object *given, struct error *err)
{
    struct sandbox_request *request = &parsed->request;
    struct copy_path *copy_path = &parsed->copy_paths[request->input_count++];
    char host[PATH_MAX];
    char folded[PATH_MAX];
    char guest[PATH_MAX];

    if (host_path(&request->policy->inputs, json_text(given), host, err) < 0)
        return fail_within(err, "\"files\"");
    if (!pathname_fold("/", host, folded) ||
        !pathname_fold(request->tool ? TOOL_INBOX : TOOL_WORKDIR, pathname_last(folded), guest))
        return fail_argument(err, "a path in \"files\" is too long");
    /* A lasting sandbox has a working folder of its own. */
    const char *place = parsed->kind == MCP_SHELL ? pathname_last(guest) : guest;
    if (copy_path_open_stored_input(copy_path, host, place, &parsed->unopened) < 0)
        keep_unopened(parsed, copy_path, host, place);
    copy_path->has_default_place = !request->tool && parsed->kind != MCP_SHELL;
    return 0;
}

int mcp_arguments_content(json_object *object, struct buffer *content, struct error *err)
{
    json_object *text = json_get(object, "content", json_type_string);
    json_object *coded = json_get(object, "content_base64", json_type_string);
    const char *data = json_object_get_string(text ?: coded);
    const size_t size = (size_t)json_object_get_string_len(text ?: coded);

    if (!text == !coded)
        return fail_argument(err, "give a file either \"content\" or \"content_base64\"");
    if (coded)
        return base64_decode(content, data, size, err) < 0 ? fail_within(err, "\"content_base64\"")
                                                           : 0;
    buffer_append(content, data, size);
    return 0;
}

/* A remote client sends a file's content. Its path is only ever a path in the guest. */
static int add_sent_input(struct mcp_arguments *parsed, json_object *given, struct error *err)
{
    const size_t index = parsed->request.input_count++;
    struct buffer *content = &parsed->contents[index];
    const char *path = json_get_text(given, "path");

    if (!path)
        return fail_argument(err, "each of \"files\" is {\"path\": IN_THE_SANDBOX, \"content\": "
                                  "TEXT}: this server does not read its own files for a client");
    if (mcp_arguments_content(given, content, err) < 0 ||
        copy_path_inline(
            &parsed->copy_paths[index], path,
            (struct inline_file){.data = content->data, .size = content->size, .mode = FILE_MODE},
            err) < 0)
        return fail_within(err, "\"files\"");
    return 0;
}

static int add_collected(struct mcp_arguments *parsed, json_object *given, struct error *err)
{
    struct sandbox_request *request = &parsed->request;
    struct copy_path *copy_path =
        &parsed->copy_paths[request->input_count + request->output_count++];

    if (copy_path_inline(copy_path, json_text(given) ?: "",
                         (struct inline_file){.sink = &parsed->collected.sink}, err) < 0)
        return fail_argument(err, "each of \"collect\" is a path in the sandbox");
    return 0;
}

static int add_output(struct mcp_arguments *parsed, json_object *given, struct error *err)
{
    struct sandbox_request *request = &parsed->request;
    struct copy_path *copy_path =
        &parsed->copy_paths[request->input_count + request->output_count++];
    const char *guest = json_get_text(given, "path");
    json_object *to = NULL;
    const int members = 1 + json_object_object_get_ex(given, "to", &to);
    char folded[PATH_MAX];
    char host[PATH_MAX];

    if (!guest || !*guest || json_object_object_length(given) != members ||
        !pathname_fold(TOOL_WORKDIR, guest, folded))
        return fail_argument(err,
                             "each of \"save\" is {\"path\": IN_THE_SANDBOX, \"to\": ON_THE_HOST}");
    if (host_path(&request->policy->outputs, to ? json_text(to) : pathname_last(folded), host,
                  err) < 0)
        return fail_within(err, "\"save\"");
    /* It may merge into a folder that an earlier call saved, but a failed run replaces nothing. */
    if (copy_path_open_output(copy_path, host, guest, true, &parsed->unopened) < 0)
        keep_unopened(parsed, copy_path, host, guest);
    copy_path->overwrite = false;
    return 0;
}

/* Admission checks these too, but its messages name the command line's options. */
static int check_collisions(const struct sandbox_request *request, struct error *err)
{
    if (collisions_check_input_paths(request->inputs, request->input_count, "/", false, err) < 0)
        return fail_argument(err, "two of \"files\" have the same name");
    if (collisions_check_output_paths(request->outputs, request->output_count, NULL, err) == 0)
        return 0;
    if (err->code != ERROR_BAD_USAGE)
        return -1;
    return fail_argument(err, "two of \"save\" would go to one place: give each its own \"to\"");
}

typedef int copy_reader(struct mcp_arguments *parsed, json_object *given, struct error *err);

static int read_each(struct mcp_arguments *parsed, json_object *list, copy_reader *add,
                     struct error *err)
{
    for (size_t i = 0; i < json_length(list) && !parsed->request.unopened; i++) {
        if (add(parsed, json_object_array_get_idx(list, i), err) < 0)
            return -1;
    }
    return 0;
}

/* check_names() has refused "save" from a remote client. */
static int read_copies(struct mcp_arguments *parsed, const struct mcp_call *call, struct error *err)
{
    json_object *files = json_get(call->arguments, "files", json_type_array);
    json_object *save = json_get(call->arguments, "save", json_type_array);
    json_object *collect = json_get(call->arguments, "collect", json_type_array);
    const size_t outputs = json_length(save) + json_length(collect);
    const size_t count = json_length(files) + outputs;

    if (MAX(json_length(files), outputs) > MCP_FILES_MAX)
        return fail_argument(err, "a call copies at most %d paths each way: name their folder",
                             MCP_FILES_MAX);
    parsed->copy_paths = memory_new(count, sizeof(*parsed->copy_paths));
    parsed->contents = memory_new(count, sizeof(*parsed->contents));
    while (parsed->copy_path_count < count)
        parsed->copy_paths[parsed->copy_path_count++] = COPY_PATH_NONE;
    parsed->request.inputs = parsed->copy_paths;
    parsed->request.outputs = parsed->copy_paths + json_length(files);
    if (read_each(parsed, files, call->settings->is_remote ? add_sent_input : add_input, err) < 0 ||
        read_each(parsed, save, add_output, err) < 0 ||
        (!parsed->request.unopened && check_collisions(&parsed->request, err) < 0))
        return -1;
    return read_each(parsed, collect, add_collected, err);
}

static int set_script(struct mcp_arguments *parsed, const char *program, const char *flag,
                      json_object *arguments, const char *name, struct error *err)
{
    const char *code = json_get_text(arguments, name);

    if (!code)
        return fail_argument(err, "\"%s\" must be a string with no NUL", name);
    if (strlen(code) > CODE_MAX)
        return fail_argument(err, "\"%s\" must be under 128K: pass data in \"stdin\"", name);
    parsed->command = memory_new(4, sizeof(*parsed->command));
    memcpy(parsed->command, (const char *[]){program, flag, code}, 3 * sizeof(*parsed->command));
    return 0;
}

static int read_code(struct mcp_arguments *parsed, json_object *arguments, struct error *err)
{
    const char *language = json_get_text(arguments, "language");
    const char *flag = NULL;
    const char *program =
        language ? mcp_catalog_interpreter(parsed->request.policy, language, &flag) : NULL;

    if (!program)
        return fail_argument(err, "\"language\" must be one of those in the tool's schema");
    return set_script(parsed, program, flag, arguments, "code", err);
}

static int read_command(struct mcp_arguments *parsed, json_object *arguments, struct error *err)
{
    parsed->command = json_text_list(json_get(arguments, "command", json_type_array), 0);
    if (!parsed->command || !*parsed->command)
        return fail_argument(err, "\"command\" must list a program and its arguments, as strings");
    return 0;
}

static int read_run(struct mcp_arguments *parsed, enum mcp_kind kind, json_object *arguments,
                    struct error *err)
{
    struct sandbox_request *request = &parsed->request;
    json_object *input = json_get(arguments, "stdin", json_type_string);
    json_object *timeout = json_object_object_get(arguments, "timeout");

    if ((kind == MCP_SHELL      ? set_script(parsed, "bash", "-c", arguments, "command", err)
         : kind == MCP_RUN_CODE ? read_code(parsed, arguments, err)
                                : read_command(parsed, arguments, err)) < 0)
        return -1;
    request->command = parsed->command;
    request->io.input_data = json_object_get_string(input);
    request->io.input_size = (size_t)json_object_get_string_len(input);
    if (timeout &&
        ((json_object_is_type(timeout, json_type_string) && !json_text(timeout)) ||
         units_parse_duration(json_object_get_string(timeout), &request->timeout, err) < 0 ||
         request->timeout == 0))
        return fail_argument(err, "\"timeout\" must be a time above 0, such as \"30s\"");
    request->io.max_output = mcp_catalog_max_output(request);
    return 0;
}

/* The server's own image and limits are for commands. A tool has the policy's. */
static void read_tool(struct sandbox_request *request, const struct mcp_call *call)
{
    const struct tool *tool = call->target.tool;
    json_object *input = call->arguments;

    request->requested_egress = mcp_catalog_egress(request, tool);
    sandbox_request_set_limits(request, &(struct limits){0});
    request->image = NULL;
    request->tool = tool ? tool->name : call->name;
    if (call->target.kind == MCP_TOOL_ENVELOPE &&
        !json_object_object_get_ex(call->arguments, "input", &input)) {
        request->io.input_data = "{}";
        request->io.input_size = strlen("{}");
    } else {
        request->io.input_data = json_format(input, false, &request->io.input_size);
    }
}

int mcp_arguments_read(struct mcp_arguments *parsed, const struct mcp_call *call, struct error *err)
{
    const enum mcp_kind kind = call->target.kind;
    const bool has_own_names = kind == MCP_TOOL || kind == MCP_UNKNOWN;

    parsed->kind = kind;
    parsed->tool = call->target.tool;
    parsed->request.io.tail = &parsed->tail;
    mcp_collected_init(&parsed->collected, parsed->request.io.budget);
    if (!has_own_names && check_names(call, err) < 0)
        return -1;
    if (kind > MCP_SHELL)
        return 0;
    if (kind <= MCP_TOOL_ENVELOPE)
        read_tool(&parsed->request, call);
    else if (read_run(parsed, kind, call->arguments, err) < 0)
        return -1;
    return has_own_names ? 0 : read_copies(parsed, call, err);
}

void mcp_arguments_free(struct mcp_arguments *parsed)
{
    for (size_t i = 0; i < parsed->copy_path_count; i++) {
        copy_path_close(&parsed->copy_paths[i]);
        buffer_free(&parsed->contents[i]);
    }
    free(parsed->copy_paths);
    free(parsed->contents);
    free(parsed->command);
    output_tail_free(&parsed->tail);
    mcp_collected_free(&parsed->collected);
}
