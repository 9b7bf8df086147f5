/* A run request as a form: a part with a file name is a file, and any other is a field. */
#include <string.h>

#include "vmm/base/json_list.h"
#include "vmm/server/api/native/run_request.h"
#include "vmm/server/multipart.h"

#define FIELDS_MAX 10000

static int read_part(struct multipart *parts, struct exchange *x, struct buffer *content,
                     struct error *err)
{
    char chunk[64 * KIB];
    ssize_t got;

    while ((got = multipart_read(parts, chunk, sizeof(chunk), err)) > 0) {
        if (exchange_hold(x, (size_t)got, err) < 0)
            return -1;
        buffer_append(content, chunk, (size_t)got);
    }
    return (int)got;
}

static int add_field(struct run_request *run_request, struct exchange *x, const char *name,
                     const struct buffer *text, struct error *err)
{
    static const char *const in_json[] = {"input", "command", "env", "labels", NULL};
    static const char *const repeatable[] = {"collect", "exclude", "allow",
                                             "secret",  "label",   NULL};
    SCOPED_JSON json_object *value = NULL;

    if (!text_list_has(in_json, name))
        value = json_object_new_string_len(text->data, (int)text->size);
    else if (exchange_parse_json(x, text, &value, err) < 0)
        return fail_within(err, "cannot read the field '%s' as JSON", name);
    if (text_list_has(repeatable, name)) {
        if (!json_get(run_request->fields, name, json_type_array))
            json_set(run_request->fields, name, json_new_array());
        json_append(json_get(run_request->fields, name, json_type_array), TAKE(value));
    } else if (json_object_object_get_ex(run_request->fields, name, NULL)) {
        return fail(err, ERROR_BAD_REQUEST, "the field '%.80s' is given twice", name);
    } else {
        json_set(run_request->fields, name, TAKE(value));
    }
    return 0;
}

/* Skips empty parts, since forms also send the fields that were left blank. */
static int take_part(struct run_request *run_request, struct exchange *x, struct multipart *parts,
                     struct error *err)
{
    SCOPED_BUFFER struct buffer content = {0};

    if (read_part(parts, x, &content, err) < 0)
        return -1;
    if (parts->filename && (*parts->filename || content.size > 0)) {
        struct upload *file = run_request_add_upload(run_request, parts->filename, err);
        if (!file)
            return -1;
        file->content = content;
        content = (struct buffer){0};
        return 0;
    }
    if (!parts->name)
        return fail(err, ERROR_BAD_REQUEST, "a part of the form has no name");
    return content.size > 0 ? add_field(run_request, x, parts->name, &content, err) : 0;
}

int run_request_read_form(struct run_request *run_request, struct exchange *x, struct error *err)
{
    SCOPED_MULTIPART struct multipart parts = {0};
    int found;

    run_request->fields = json_new_object();
    if (multipart_open(&parts, x, err) < 0)
        return -1;
    for (size_t count = 0; (found = multipart_next(&parts, err)) > 0; count++) {
        if (count - run_request->upload_count == FIELDS_MAX)
            return fail(err, ERROR_TOO_LARGE, "the form has over %d fields", FIELDS_MAX);
        if (take_part(run_request, x, &parts, err) < 0)
            return -1;
    }
    return found;
}
