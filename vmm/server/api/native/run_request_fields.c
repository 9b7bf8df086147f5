/* The fields of a run request. They have the names of `mayfly run`'s options. Null is as if left
 * out, except in "input", where it is a value like any other. */
#include <string.h>
#include <sys/stat.h>

#include "vmm/base/base64.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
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

/* Reads the members of a file, or of a folder's entry that is one. */
static int read_file_members(struct upload *file, json_object *item, struct error *err)
{
    json_object_object_foreach (item, name, value) {
        if (read_file_member(file, name, value, err) < 0)
            return fail_within(err, "%.80s", name);
    }
    return file->content.data ? 0 : fail_type(err, "given \"content_base64\" or \"content\"");
}

static int read_entry(struct inline_entry *entry, json_object *item, struct error *err)
{
    struct upload file = {.mode = S_IFREG | 0644};

    entry->path = json_get_text(item, "path");
    entry->target = json_get_text(item, "link");
    if (!entry->path)
        return fail_type(err, "an object with a \"path\"");
    if (entry->target || json_get_flag(item, "folder")) {
        entry->mode = entry->target ? S_IFLNK | 0777 : S_IFDIR | 0755;
        return json_object_object_length(item) == 2 && (!entry->target || *entry->target)
                   ? 0
                   : fail_type(err, "a \"path\" with only a \"link\", or only \"folder\"");
    }
    const int status = read_file_members(&file, item, err);
    entry->content = file.content;
    entry->mode = file.mode;
    return status;
}

static int read_folder(struct upload *folder, json_object *item, struct error *err)
{
    json_object *entries = json_get(item, "entries", json_type_array);
    const size_t count = json_length(entries);

    if (json_object_object_length(item) != 2)
        return fail(err, ERROR_BAD_REQUEST, "a folder has only \"path\" and \"entries\"");
    if (count > RUN_REQUEST_ENTRIES_MAX)
        return fail(err, ERROR_TOO_LARGE, "a folder has over %d entries: use an archive",
                    RUN_REQUEST_ENTRIES_MAX);
    folder->mode = S_IFDIR | 0755;
    folder->entries = memory_new(count + 1, sizeof(*folder->entries));
    folder->entry_count = count;
    for (size_t i = 0; i < count; i++) {
        if (read_entry(&folder->entries[i], json_object_array_get_idx(entries, i), err) < 0)
            return fail_within(err, "entry %zu", i);
    }
    return inline_tree_sort(folder->entries, count, err);
}

static int read_file(struct run_request *run_request, json_object *item, struct error *err)
{
    const char *path = json_get_text(item, "path");

    if (!path)
        return fail_type(err, "an object with a \"path\"");
    struct upload *file = run_request_add_upload(run_request, path, err);
    if (!file)
        return -1;
    return json_get(item, "entries", json_type_array) ? read_folder(file, item, err)
                                                      : read_file_members(file, item, err);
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

/* A tool takes fields that it may not set, so that the denial is audited. */
#define FOR_RUNS (REQUEST_RUN | REQUEST_TOOL)
#define FOR_NEW_VMS (FOR_RUNS | REQUEST_SANDBOX)
#define FOR_COMMANDS (FOR_RUNS | REQUEST_EXEC)
#define FOR_ALL (FOR_COMMANDS | REQUEST_SANDBOX)

#define AT(member) offsetof(struct run_request, member)

static const struct field {
    const char *name;
    field_reader *read;
    size_t offset;
    unsigned kinds;
} fields[] = {
    {"command", read_list, AT(request.command), FOR_COMMANDS},
    {"input", read_input, AT(input), REQUEST_TOOL},
    {"stdin", read_bytes, AT(input), REQUEST_RUN | REQUEST_EXEC},
    {"stdin_base64", read_base64, AT(input), REQUEST_RUN | REQUEST_EXEC},
    {"env", read_pairs, AT(request.env), FOR_ALL},
    {"files", read_files, 0, FOR_ALL},
    {"collect", read_list, AT(collect), FOR_COMMANDS},
    {"changes", read_text, AT(changes), FOR_COMMANDS},
    {"exclude", read_list, AT(request.exclude), FOR_ALL},
    {"image", read_text, AT(request.image), FOR_NEW_VMS},
    {"engine", read_engine, AT(request.engine), FOR_NEW_VMS},
    {"workdir", read_text, AT(request.workdir), FOR_ALL},
    {"user", read_text, AT(request.user), FOR_ALL},
    {"tty", read_flag, AT(request.io.terminal), FOR_COMMANDS},
    {"timeout", read_timeout, AT(request.timeout), FOR_COMMANDS},
    {"cpu_time", read_duration, AT(request.cpu_time), FOR_NEW_VMS},
    {"memory", read_size, AT(request.vm_size.memory), FOR_NEW_VMS},
    {"disk", read_size, AT(request.vm_size.disk), FOR_NEW_VMS},
    {"cpus", read_cpus, AT(request.vm_size.cpus), FOR_NEW_VMS},
    {"max_output", read_size, AT(request.io.max_output), FOR_COMMANDS},
    {"allow", read_list, AT(request.requested_egress.allow), FOR_NEW_VMS},
    {"secret", read_list, AT(request.requested_egress.secrets), FOR_NEW_VMS},
    {"volumes", read_list, AT(request.volumes), FOR_NEW_VMS},
    {"volume", read_list, AT(request.volumes), FOR_NEW_VMS},
    {"cold", read_flag, AT(request.cold), FOR_NEW_VMS},
    {"dry_run", read_flag, AT(request.dry_run), FOR_RUNS},
    {"task", read_text, AT(request.task), FOR_NEW_VMS},
    {"labels", read_pairs, AT(request.labels), FOR_NEW_VMS},
    {"label", read_pairs, AT(request.labels), FOR_NEW_VMS},
    {"async", read_flag, AT(async), FOR_COMMANDS},
    {"webhook", read_text, AT(webhook), FOR_COMMANDS},
    {"stream", read_flag, AT(stream), REQUEST_RUN | REQUEST_EXEC},
    {"detach", read_flag, AT(request.detach), REQUEST_EXEC},
    {"name", read_text, AT(request.session.name), REQUEST_SANDBOX},
    {"lifetime", read_duration, AT(request.session.expires_in), REQUEST_SANDBOX},
    {"idle", read_duration, AT(request.session.idle), REQUEST_SANDBOX},
    {"disk_only", read_flag, AT(request.session.from_disk), REQUEST_SANDBOX},
    {"from", read_text, AT(from), REQUEST_SANDBOX},
};

/* "cpu-time" means the same as "cpu_time". */
static const struct field *find_field(const char *given)
{
    char name[FIELD_NAME_MAX] = "";

    for (size_t i = 0; i < strnlen(given, sizeof(name) - 1); i++)
        name[i] = (char)(given[i] == '-' ? '_' : given[i]);
    for (const struct field *field = fields; field < fields + ARRAY_LEN(fields); field++) {
        if (!strcmp(field->name, name))
            return field;
    }
    return NULL;
}

static int fail_no_field(const struct run_request *run_request, const char *name, bool is_known,
                         struct error *err)
{
    const char *hint = "GET /openapi.json lists them";

    if (run_request->kind == REQUEST_TOOL)
        hint = "a tool's arguments go in \"input\"";
    else if (is_known && run_request->kind == REQUEST_SANDBOX)
        hint = "a new sandbox runs no command, and \"lifetime\" limits it";
    else if (is_known && run_request->kind == REQUEST_EXEC)
        hint = "a command cannot change what its sandbox was created with";
    return fail(err, ERROR_BAD_REQUEST, "there is no field '%.80s': %s", name, hint);
}

int run_request_apply_fields(struct run_request *run_request, struct error *err)
{
    struct sandbox_request *request = &run_request->request;

    json_object_object_foreach (run_request->fields, name, value) {
        const struct field *field = find_field(name);
        if (!field || !(field->kinds & run_request->kind))
            return fail_no_field(run_request, name, field, err);
        if ((value || field->read == read_input) &&
            field->read(run_request, value, (char *)run_request + field->offset, err) < 0)
            return fail_within(err, "%s", name);
    }
    if (run_request->kind == REQUEST_SANDBOX)
        session_request_begin(&request->session);
    if (request->tool && !run_request->input.data)
        buffer_append(&run_request->input, "{}", 2);
    const bool only_copies = run_request->kind == REQUEST_EXEC && !request->command &&
                             (run_request->upload_count > 0 || run_request->collect);
    if (!request->tool && !request->session.wanted && !request->image && !only_copies &&
        !(request->command && *request->command))
        return fail(err, ERROR_BAD_REQUEST,
                    "\"command\" is missing, such as [\"sh\", \"-c\", \"...\"]");
    if (requested_egress_check(&request->requested_egress, err) < 0)
        return -1;
    request->io.input_data = run_request->input.data;
    request->io.input_size = run_request->input.size;
    return 0;
}
