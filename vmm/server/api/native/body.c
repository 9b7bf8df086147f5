#include "vmm/server/api/native/body.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>

#include "vmm/base/json_list.h"
#include "vmm/base/units.h"

static int check_names(json_object *object, const char *kind, const char *const *known,
                       struct error *err)
{
    json_object_object_foreach (object, name, value) {
        (void)value;
        if (!text_list_has(known, name))
            return fail(err, ERROR_BAD_REQUEST,
                        "there is no %s '%.80s': GET /openapi.json lists them", kind, name);
    }
    return 0;
}

json_object *body_read(struct http_call *call, const char *const *fields, struct error *err)
{
    SCOPED_JSON json_object *body = front_read_json(call, err);

    return body && check_names(body, "field", fields, err) == 0 ? TAKE(body) : NULL;
}

int query_check(const struct exchange *x, const char *const *names, struct error *err)
{
    json_object *query = exchange_queries(x);

    for (const char *const *name = names; *name; name++) {
        if (json_length(json_get(query, *name, json_type_array)) > 1)
            return fail(err, ERROR_BAD_REQUEST, "the parameter '%s' is given twice", *name);
    }
    return check_names(query, "parameter", names, err);
}

#define fail_field(err, field, what) fail(err, ERROR_BAD_REQUEST, "%s: it must be " what, field)

int body_text(json_object *body, const char *field, const char **text, struct error *err)
{
    json_object *value = json_object_object_get(body, field);

    if (!value)
        return 0;
    *text = json_text(value);
    return *text ? 0 : fail_field(err, field, "a string with no NUL");
}

int body_flag(json_object *body, const char *field, bool *flag, struct error *err)
{
    json_object *value = json_object_object_get(body, field);

    if (!value)
        return 0;
    *flag = json_object_get_boolean(value);
    return json_object_is_type(value, json_type_boolean) ? 0
                                                         : fail_field(err, field, "true or false");
}

/* A string's text, or any other value as JSON. NULL if the field is absent or null. */
static const char *written(json_object *body, const char *field)
{
    json_object *value = json_object_object_get(body, field);

    return !value || json_text(value) ? json_text(value) : json_format(value, false, NULL);
}

static int fail_count(const char *name, int64_t max, struct error *err)
{
    return fail(err, ERROR_BAD_REQUEST, "%s: it must be a whole number from 1 to %" PRId64, name,
                max);
}

/* In JSON, 2.0 is a whole number too. */
int body_count(json_object *body, const char *field, unsigned max, unsigned *count,
               struct error *err)
{
    json_object *value = json_object_object_get(body, field);
    const bool is_number =
        json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double);
    const double number = is_number ? json_object_get_double(value) : 0;

    if (!value)
        return 0;
    if (!(number >= 1 && number <= max) || number != (unsigned)number)
        return fail_count(field, max, err);
    *count = (unsigned)number;
    return 0;
}

int query_count(const struct exchange *x, const char *name, int64_t max, int64_t *count,
                struct error *err)
{
    const char *text = exchange_query(x, name);

    if (!text)
        return 0;
    errno = 0;
    *count = strtoll(text, NULL, 10);
    if (errno || text[strspn(text, "0123456789")] || *count < 1 || *count > max)
        return fail_count(name, max, err);
    return 0;
}

int body_size(json_object *body, const char *field, uint64_t *size, struct error *err)
{
    const char *text = written(body, field);

    if (text && units_parse_size(text, size, err) < 0)
        return fail_within(err, "%s", field);
    return text && *size == 0 ? fail_field(err, field, "more than 0") : 0;
}

int body_duration(json_object *body, const char *field, int64_t *span, struct error *err)
{
    const char *text = written(body, field);

    if (text && units_parse_duration(text, span, err) < 0)
        return fail_within(err, "%s", field);
    return text && *span == 0 ? fail_field(err, field, "more than 0") : 0;
}
