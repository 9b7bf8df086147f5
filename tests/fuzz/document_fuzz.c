/* The strict JSON reader. What it accepts, json-c reads the same way, the lenient mode accepts too,
 * and it reads back unchanged once formatted. */
#include "tests/fuzz/fuzz.h"
#include "vmm/base/document.h"

/* json-c clamps large integers, so numbers are compared only where it cannot have. */
static bool agree(json_object *ours, json_object *theirs)
{
    json_type type = json_object_get_type(ours);

    if (type == json_type_int || type == json_type_double) {
        double number = json_object_get_double(theirs);
        return number > 9e18 || number < -9e18 || number == json_object_get_double(ours);
    }
    if (type != json_object_get_type(theirs))
        return false;
    if (type == json_type_array) {
        for (size_t i = 0; i < json_object_array_length(ours); i++)
            require(
                agree(json_object_array_get_idx(ours, i), json_object_array_get_idx(theirs, i)));
        return json_object_array_length(ours) == json_object_array_length(theirs);
    }
    if (type != json_type_object)
        return json_object_equal(ours, theirs);
    json_object_object_foreach (ours, key, member)
        require(agree(member, json_object_object_get(theirs, key)));
    return json_object_object_length(ours) == json_object_object_length(theirs);
}

static void compare_with_json_c(const struct input *input, json_object *value)
{
    SCOPED_FREE char *text = strndup((const char *)input->data, input->size);
    enum json_tokener_error status;
    SCOPED_JSON json_object *theirs = json_tokener_parse_verbose(text, &status);

    /* It knows no byte order mark, and nests less deeply. */
    if (input->data[0] < 0x80 && status != json_tokener_error_depth)
        require(status == json_tokener_success && agree(value, theirs));
}

bool fuzz_one(struct input *input)
{
    const char *text = (const char *)input->data;
    SCOPED_FAULTS struct faults faults = {.file = "input"};
    SCOPED_JSON json_object *source = NULL;
    SCOPED_JSON json_object *value = NULL;
    SCOPED_JSON json_object *again = NULL;
    struct error err = {0};
    size_t size;

    SCOPED_JSON json_object *any_bytes = json_parse_object(text, input->size, &err);
    require(document_parse_source(text, input->size, &source, &faults) == 0 || faults.errors > 0);
    if (document_parse(text, input->size, &value, &err) < 0)
        return refused(&err, ERROR_NONE) || faults.errors == 0;
    require(faults.errors == 0 && agree(value, source));
    if (input->data[0] == '{')
        require(any_bytes && agree(value, any_bytes));
    compare_with_json_c(input, value);
    text = json_format(value, false, &size);
    require(document_parse(text, size, &again, &err) == 0 && agree(value, again));
    return true;
}

void fuzz_seed(void)
{
    static const char *const texts[] = {
        "{'a': [1, -0.5e+3, 18446744073709551616, true, false, null], 'b': {'c': {}}}",
        "['\\ud83d\\ude00 \\u0000 \\n\\/\\\\', 'caf\xc3\xa9 \xf0\x9f\x98\x80']",
        "\xef\xbb\xbf// a comment\r\n{'a': 1, /* another */ 'b': [2,],}",
    };

    for (size_t i = 0; i < ARRAY_LEN(texts); i++) {
        seed_json(texts[i]);
        seed_end();
    }
    seed_bytes(u"\ufeff[\"\U0001f600\"]", 14);
    seed_end();
}
