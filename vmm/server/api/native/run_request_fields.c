/* The fields of a run request. They have the names of `mayfly run`'s options. Null is as if left
 * out, except in "input", where it is a value like any other. */
#include <string.h>
#include <sys/stat.h>

#include "vmm/base/base64.h"
#include "vmm/base/json_list.h"
#include "vmm/server/api/native/run_request.h"

#define LIST_MAX 100000
#define FIELD_NAME_MAX 32

#define fail_type(err, what) fail(err, ERROR_BAD_REQUEST, "it must be " what)

typedef int field_reader(struct run_request *run_request, json_object *value, void *target,
                         struct error *err);

/* Defines a reader that needs nothing but the value and where to put it. */
#define READER(name, type)                                                                         \
    static int name##_into(json_object *value, __typeof__(type) *target, struct error *err);       \
    static int name(struct run_request *run_request, json_object *value, void *target,             \
                    struct error *err)                                                             \
    {                                                                                              \
        (void)run_request;                                                                         \
        return name##_into(value, target, err);                                                    \
    }                                                                                              \
    static int name##_into(json_object *value, __typeof__(type) *target, struct error *err)

/* The text of a string, number or boolean, as it was written. Any other type gives "". */
static const char *scalar_text(json_object *value)
{
    if (json_object_is_type(value, json_type_string))
        return json_text(value) ? json_text(value) : "";
    const bool is_scalar = value && !json_object_is_type(value, json_type_object) &&
                           !json_object_is_type(value, json_type_array);
    return is_scalar ? json_object_get_string(value) : "";
}

READER(read_text, const char *)
{
    *target = json_text(value);
    return *target && **target ? 0 : fail_type(err, "a string that is not empty and has no NUL");
}

READER(read_flag, bool)
{
    *target = !strcmp(scalar_text(value), "true");
    return *target || !strcmp(scalar_text(value), "false") ? 0 : fail_type(err, "true or false");
}

READER(read_size, uint64_t)
{
    if (units_parse_size(scalar_text(value), target, err) < 0)
        return -1;
    return *target ? 0 : fail_type(err, "more than 0");
}

READER(read_duration, int64_t)
{
    if (units_parse_duration(scalar_text(value), target, err) < 0)
        return -1;
    return *target ? 0 : fail_type(err, "more than 0");
}

READER(read_timeout, int64_t)
{
    *target = NO_DEADLINE;
    return strcasecmp(scalar_text(value), "none") ? read_duration_into(value, target, err) : 0;
}

READER(read_cpus, unsigned)
{
    const char *text = scalar_text(value);
    const unsigned long count = text[strspn(text, "0123456789")] ? 0 : strtoul(text, NULL, 10);

    *target = (unsigned)count;
    if (count < 1 || count > VM_CPUS_MAX)
        return fail(err, ERROR_BAD_REQUEST, "it must be a whole number from 1 to %d", VM_CPUS_MAX);
    return 0;
}

READER(read_engine, const char *)
{
    const char *asked;

    if (read_text_into(value, &asked, err) < 0)
        return -1;
    if (!strcmp(*target, "auto"))
        *target = asked;
    if (strcmp(asked, "auto") != 0 && strcmp(asked, *target) != 0)
        return fail(err, ERROR_BAD_REQUEST, "this server runs only the %s engine", *target);
    return 0;
}

READER(read_list, const char *const *)
{
    if (*target)
        return fail(err, ERROR_BAD_REQUEST, "it is given twice");
    if (json_object_is_type(value, json_type_array) && json_object_array_length(value) <= LIST_MAX)
        *target = json_text_list(value, 0);
    return *target ? 0 : fail_type(err, "an array of at most 100,000 strings, with no NUL");
}

/* An object, or NAME=VALUE strings. */
static int read_pairs(struct run_request *run_request, json_object *value, void *target,
                      struct error *err)
{
    if (json_object_is_type(value, json_type_array))
        return read_list_into(value, target, err);
    if (!json_object_is_type(value, json_type_object))
        return fail_type(err, "an object, or an array of NAME=VALUE");
    json_object *pairs = json_new_array();
    json_append(run_request->texts, pairs);
    json_object_object_foreach (value, name, member) {
        SCOPED_BUFFER struct buffer pair = {0};
        if (!*name || strchr(name, '='))
            return fail(err, ERROR_BAD_REQUEST, "'%.80s' cannot be a name", name);
        if (!json_text(member) && !*scalar_text(member))
            return fail(err, ERROR_BAD_REQUEST, "'%.80s' must be a string with no NUL", name);
        buffer_printf(&pair, "%s=%s", name, scalar_text(member));
        json_append_text(pairs, pair.data);
    }
    return read_list_into(pairs, target, err);
}

static int read_content(json_object *value, bool is_base64, struct buffer *content,
                        struct error *err)
{
    if (content->data)
        return fail(err, ERROR_BAD_REQUEST, "it is given both as text and in base64");
    if (!json_object_is_type(value, json_type_string))
        return fail_type(err, "a string");
    const char *text = json_object_get_string(value);
    const size_t size = (size_t)json_object_get_string_len(value);
    if (is_base64)
        return base64_decode(content, text, size, err);
    buffer_append(content, text, size);
    return 0;
}

READER(read_bytes, struct buffer)
{
    return read_content(value, false, target, err);
}

READER(read_base64, struct buffer)
{
    return read_content(value, true, target, err);
}

READER(read_input, struct buffer)
{
    size_t size;
    const char *text = json_format(value, false, &size);

    (void)err;
    buffer_append(target, text, size);
    return 0;
}

/* Ignores "size" and "sha256", so that a result's files can be sent back unchanged. */
static int read_file_member(struct upload *file, const char *name, json_object *value,
                            struct error *err)
{
    bool executable = false;

    if (!value || !strcmp(name, "path") || !strcmp(name, "size") || !strcmp(name, "sha256"))
        return 0;
    if (!strcmp(name, "content") || !strcmp(name, "content_base64"))
        return read_content(value, strcmp(name, "content") != 0, &file->content, err);
    if (strcmp(name, "executable") != 0)
        return fail(err, ERROR_BAD_REQUEST, "a file has no such field");
    if (read_flag_into(value, &executable, err) < 0)
        return -1;
    file->mode |= executable ? S_IXUSR | S_IXGRP | S_IXOTH : 0;
    return 0;
}

static int read_file(struct run_request *run_request, json_object *item, struct error *err)
{
    const char *path = json_get_text(item, "path");

    if (!path)
        return fail_type(err, "an object with a \"path\"");
    struct upload *file = run_request_add_upload(run_request, path, err);
    if (!file)
        return -1;
    json_object_object_foreach (item, name, value) {
        if (read_file_member(file, name, value, err) < 0)
            return fail_within(err, "%.80s", name);
    }
    return file->content.data ? 0 : fail_type(err, "given \"content_base64\" or \"content\"");
}

static int read_files(struct run_request *run_request, json_object *value, void *target,
                      struct error *err)
{
    (void)target;
    if (!json_object_is_type(value, json_type_array))
        return fail_type(err, "an array");
    for (size_t i = 0; i < json_object_array_length(value); i++) {
        if (read_file(run_request, json_object_array_get_idx(value, i), err) < 0)
            return fail_within(err, "item %zu", i);
    }
    return 0;
}

enum use {
    FOR_BOTH, /* includes fields that a tool may not set, so that the denial is audited */
    FOR_COMMANDS,
    FOR_TOOLS,
};

#define AT(member) offsetof(struct run_request, member)

static const struct field {
    const char *name;
    field_reader *read;
    size_t offset;
    enum use use;
} fields[] = {
    {"command", read_list, AT(request.command), FOR_BOTH},
    {"input", read_input, AT(input), FOR_TOOLS},
    {"stdin", read_bytes, AT(input), FOR_COMMANDS},
    {"stdin_base64", read_base64, AT(input), FOR_COMMANDS},
    {"env", read_pairs, AT(request.env), FOR_BOTH},
    {"files", read_files, 0, FOR_BOTH},
    {"collect", read_list, AT(collect), FOR_BOTH},
    {"changes", read_text, AT(changes), FOR_BOTH},
    {"exclude", read_list, AT(request.exclude), FOR_BOTH},
    {"image", read_text, AT(request.image), FOR_BOTH},
    {"engine", read_engine, AT(request.engine), FOR_BOTH},
    {"workdir", read_text, AT(request.workdir), FOR_BOTH},
    {"user", read_text, AT(request.user), FOR_BOTH},
    {"tty", read_flag, AT(request.io.terminal), FOR_BOTH},
    {"timeout", read_timeout, AT(request.timeout), FOR_BOTH},
    {"cpu_time", read_duration, AT(request.cpu_time), FOR_BOTH},
    {"memory", read_size, AT(request.vm_size.memory), FOR_BOTH},
    {"disk", read_size, AT(request.vm_size.disk), FOR_BOTH},
    {"cpus", read_cpus, AT(request.vm_size.cpus), FOR_BOTH},
    {"max_output", read_size, AT(request.io.max_output), FOR_BOTH},
    {"allow", read_list, AT(request.requested_egress.allow), FOR_BOTH},
    {"secret", read_list, AT(request.requested_egress.secrets), FOR_BOTH},
    {"cold", read_flag, AT(request.cold), FOR_BOTH},
    {"dry_run", read_flag, AT(request.dry_run), FOR_BOTH},
    {"task", read_text, AT(request.task), FOR_BOTH},
    {"labels", read_pairs, AT(request.labels), FOR_BOTH},
    {"label", read_pairs, AT(request.labels), FOR_BOTH},
    {"async", read_flag, AT(async), FOR_BOTH},
    {"webhook", read_text, AT(webhook), FOR_BOTH},
    {"stream", read_flag, AT(stream), FOR_COMMANDS},
};

/* "cpu-time" means the same as "cpu_time". */
static const struct field *find_field(const char *given, enum use use)
{
    char name[FIELD_NAME_MAX] = "";

    for (size_t i = 0; i < strnlen(given, sizeof(name) - 1); i++)
        name[i] = (char)(given[i] == '-' ? '_' : given[i]);
    for (const struct field *field = fields; field < fields + ARRAY_LEN(fields); field++) {
        if (!strcmp(field->name, name) && (field->use == FOR_BOTH || field->use == use))
            return field;
    }
    return NULL;
}

int run_request_apply_fields(struct run_request *run_request, struct error *err)
{
    struct sandbox_request *request = &run_request->request;

    json_object_object_foreach (run_request->fields, name, value) {
        const struct field *field = find_field(name, request->tool ? FOR_TOOLS : FOR_COMMANDS);
        if (!field)
            return fail(err, ERROR_BAD_REQUEST, "there is no field '%.80s'%s", name,
                        request->tool ? ": a tool's arguments go in \"input\""
                                      : ": GET /openapi.json lists them");
        if ((value || field->read == read_input) &&
            field->read(run_request, value, (char *)run_request + field->offset, err) < 0)
            return fail_within(err, "%s", name);
    }
    if (request->tool && !run_request->input.data)
        buffer_append(&run_request->input, "{}", 2);
    if (!request->tool && !request->image && !(request->command && *request->command))
        return fail(err, ERROR_BAD_REQUEST,
                    "\"command\" is missing, such as [\"sh\", \"-c\", \"...\"]");
    if (requested_egress_check(&request->requested_egress, err) < 0)
        return -1;
    request->io.input_data = run_request->input.data;
    request->io.input_size = run_request->input.size;
    return 0;
}
