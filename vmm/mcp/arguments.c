#include "vmm/mcp/arguments.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/copy/collisions.h"

/* The longest single argument that Linux accepts. */
#define CODE_MAX (128 * KIB - 1)
/* What a command prints goes into a model's context. */
#define RUN_OUTPUT_DEFAULT (64 * KIB)

#define fail_argument(err, ...) fail(err, ERROR_BAD_ARGUMENTS, __VA_ARGS__)

struct parameter {
    const char *name;
    json_type type; /* json_type_null for any */
    unsigned kinds; /* a bit for each enum mcp_kind that takes it */
};
#define FOR_RUNS (1U << MCP_RUN_CODE | 1U << MCP_RUN_COMMAND)

static const struct parameter parameters[] = {
    {"input", json_type_null, 1U << MCP_TOOL_ENVELOPE},
    {"language", json_type_string, 1U << MCP_RUN_CODE},
    {"code", json_type_string, 1U << MCP_RUN_CODE},
    {"command", json_type_array, 1U << MCP_RUN_COMMAND},
    {"stdin", json_type_string, FOR_RUNS},
    {"timeout", json_type_null, FOR_RUNS},
    {"files", json_type_array, FOR_RUNS | 1U << MCP_TOOL_ENVELOPE},
    {"save", json_type_array, FOR_RUNS | 1U << MCP_TOOL_ENVELOPE},
    {0},
};

/* Checks the arguments' names and types. Null is accepted, since models write it to omit one. */
static int check_names(json_object *arguments, enum mcp_kind kind, struct error *err)
{
    json_object_object_foreach (arguments, name, value) {
        const struct parameter *known = parameters;
        while (known->name && (strcmp(known->name, name) != 0 || !(known->kinds & 1U << kind)))
            known++;
        if (!known->name)
            return fail_argument(err, "this tool has no argument \"%.80s\"", name);
        if (value && known->type != json_type_null && !json_object_is_type(value, known->type))
            return fail_argument(err, "\"%s\" must be of the type %s", name,
                                 json_type_to_name(known->type));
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
    if (copy_path_open_stored_input(copy_path, host, guest, &parsed->unopened) < 0)
        keep_unopened(parsed, copy_path, host, guest);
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
    if (copy_path_open_output(copy_path, host, guest, false, &parsed->unopened) < 0)
        keep_unopened(parsed, copy_path, host, guest);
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

static int read_copies(struct mcp_arguments *parsed, json_object *arguments, struct error *err)
{
    json_object *files = json_get(arguments, "files", json_type_array);
    json_object *save = json_get(arguments, "save", json_type_array);
    const size_t count = json_length(files) + json_length(save);

    if (MAX(json_length(files), json_length(save)) > MCP_FILES_MAX)
        return fail_argument(err, "a call copies at most %d paths each way: name their folder",
                             MCP_FILES_MAX);
    parsed->copy_paths = memory_new(count, sizeof(*parsed->copy_paths));
    while (parsed->copy_path_count < count)
        parsed->copy_paths[parsed->copy_path_count++] = COPY_PATH_NONE;
    parsed->request.inputs = parsed->copy_paths;
    parsed->request.outputs = parsed->copy_paths + json_length(files);
    for (size_t i = 0; i < count && !parsed->request.unopened; i++) {
        if ((i < json_length(files)
                 ? add_input(parsed, json_object_array_get_idx(files, i), err)
                 : add_output(parsed, json_object_array_get_idx(save, i - json_length(files)),
                              err)) < 0)
            return -1;
    }
    return parsed->request.unopened ? 0 : check_collisions(&parsed->request, err);
}

static int read_code(struct mcp_arguments *parsed, json_object *arguments, struct error *err)
{
    const char *language = json_get_text(arguments, "language");
    const char *code = json_get_text(arguments, "code");
    const char *flag = NULL;
    const char *program =
        language ? mcp_catalog_interpreter(parsed->request.policy, language, &flag) : NULL;

    if (!program)
        return fail_argument(err, "\"language\" must be one of those in the tool's schema");
    if (!code)
        return fail_argument(err, "\"code\" must be a string with no NUL");
    if (strlen(code) > CODE_MAX)
        return fail_argument(err, "\"code\" must be under 128K: pass data in \"stdin\"");
    parsed->command = memory_new(4, sizeof(*parsed->command));
    memcpy(parsed->command, (const char *[]){program, flag, code}, 3 * sizeof(*parsed->command));
    return 0;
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

    if ((kind == MCP_RUN_CODE ? read_code : read_command)(parsed, arguments, err) < 0)
        return -1;
    request->command = parsed->command;
    request->io.input_data = json_object_get_string(input);
    request->io.input_size = (size_t)json_object_get_string_len(input);
    if (timeout &&
        ((json_object_is_type(timeout, json_type_string) && !json_text(timeout)) ||
         units_parse_duration(json_object_get_string(timeout), &request->timeout, err) < 0 ||
         request->timeout == 0))
        return fail_argument(err, "\"timeout\" must be a time above 0, such as \"30s\"");
    if (!request->io.max_output)
        request->io.max_output =
            MIN(RUN_OUTPUT_DEFAULT, policy_ceiling(request->policy, NULL, LIMIT_OF_MAX_OUTPUT));
    return 0;
}

/* The server's own image and limits are for commands. A tool has the policy's. */
static void read_tool(struct sandbox_request *request, const char *name, enum mcp_kind kind,
                      json_object *arguments)
{
    const struct tool *tool = policy_tool(request->policy, name);
    json_object *input = arguments;

    /* The server's --allow narrows each call, and a tool with no egress has nothing to narrow. */
    if (tool && !tool->inherits_egress && !tool->egress)
        request->requested_egress = (struct requested_egress){0};
    sandbox_request_set_limits(request, &(struct limits){0});
    request->image = NULL;
    request->tool = name;
    if (kind == MCP_TOOL_ENVELOPE && !json_object_object_get_ex(arguments, "input", &input)) {
        request->io.input_data = "{}";
        request->io.input_size = strlen("{}");
    } else {
        request->io.input_data = json_format(input, false, &request->io.input_size);
    }
}

int mcp_arguments_read(struct mcp_arguments *parsed, const char *name, json_object *arguments,
                       struct error *err)
{
    const enum mcp_kind kind = mcp_catalog_kind(parsed->request.policy, name);
    const bool has_own_names = kind == MCP_TOOL || kind == MCP_UNKNOWN;

    if (!has_own_names && check_names(arguments, kind, err) < 0)
        return -1;
    if (kind != MCP_RUN_CODE && kind != MCP_RUN_COMMAND)
        read_tool(&parsed->request, name, kind, arguments);
    else if (read_run(parsed, kind, arguments, err) < 0)
        return -1;
    return has_own_names ? 0 : read_copies(parsed, arguments, err);
}

void mcp_arguments_free(struct mcp_arguments *parsed)
{
    for (size_t i = 0; i < parsed->copy_path_count; i++)
        copy_path_close(&parsed->copy_paths[i]);
    free(parsed->copy_paths);
    free(parsed->command);
}
