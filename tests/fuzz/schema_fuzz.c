/* A schema, a NUL, and a value. A value passes a schema or its negation, and never both. */
#include "tests/fuzz/fuzz.h"
#include "vmm/policy/schema/schema.h"

enum answer {
    PASSES,
    FAILS,
    TOO_COMPLEX
};

static enum answer check(const struct schema *schema, json_object *value,
                         enum schema_quoting quoting)
{
    struct error err = {0};

    if (schema_check(schema, value, quoting, &err) == 0)
        return PASSES;
    if (err.code == ERROR_TOO_COMPLEX)
        return TOO_COMPLEX;
    refused(&err, ERROR_SCHEMA_MISMATCH);
    return FAILS;
}

/* A value with a fraction must pass both as written and rounded, so it may fail both schemas. */
static bool has_fraction(struct input text)
{
    return memchr(text.data, '.', text.size) || memmem(text.data, text.size, "e-", 2) ||
           memmem(text.data, text.size, "E-", 2) || memchr(text.data, '\0', text.size);
}

static void check_negation(json_object *source, json_object *value, enum answer answer, bool exact)
{
    SCOPED_FAULTS struct faults faults = {.file = "negation"};
    SCOPED_JSON json_object *negation = json_new_object();

    json_set(negation, "not", json_object_get(source));
    SCOPED_SCHEMA struct schema *schema = schema_compile(negation, 1, &faults);
    enum answer opposite = schema ? check(schema, value, SCHEMA_QUOTE_KEYS) : TOO_COMPLEX;
    require(opposite != answer || answer == TOO_COMPLEX || (answer == FAILS && !exact));
}

bool fuzz_one(struct input *input)
{
    struct input text = take_text(input);
    SCOPED_FAULTS struct faults faults = {.file = "schema"};
    SCOPED_JSON json_object *source = NULL;
    SCOPED_JSON json_object *value = NULL;
    struct error err;

    if (document_parse_source((const char *)text.data, text.size, &source, &faults) < 0 ||
        faults.errors > 0)
        return false;
    SCOPED_SCHEMA struct schema *schema = schema_compile(source, 1, &faults);
    require(!schema == (faults.errors > 0));
    if (!schema || document_parse((const char *)input->data, input->size, &value, &err) < 0)
        return false;
    enum answer answer = check(schema, value, SCHEMA_QUOTE_NOTHING);
    /* References would lead elsewhere inside another schema. */
    if (!strstr(json_object_to_json_string(source), "\"$ref\""))
        check_negation(source, value, answer, !has_fraction(*input));
    return answer == PASSES;
}

void fuzz_seed(void)
{
    static const char *const pairs[][2] = {
        {"{'type':['number','null'],'minimum':-1,'exclusiveMaximum':1e3,'multipleOf':0.01}", "2.5"},
        {"{'maximum':1e30,'exclusiveMinimum':0,'enum':[1,{'a':[2]},12345678901234567890123]}",
         "12345678901234567890123"},
        {"{'minLength':1,'maxLength':9,'pattern':'^(?<a>[\\\\w\\\\s-]|\\\\p{L})+"
         "\\\\d{1,3}[^]?\\\\u0041*(?!x).$'}",
         "'ab 12c'"},
        {"{'prefixItems':[{'format':'date-time'},{'format':'duration'},{'format':'email'},"
         "{'format':'ipv6'},{'format':'uri'},{'format':'uuid'}]}",
         "['2024-02-29T10:00:00+01:00','P1DT2H','a@b.example','::1','https://a.example/b?c#d',"
         "'123e4567-e89b-12d3-a456-426614174000']"},
        {"{'required':['a'],'properties':{'a':{'const':1}},'patternProperties':{'^b':true},"
         "'additionalProperties':false,'propertyNames':{'maxLength':2},'minProperties':1,"
         "'maxProperties':4,'dependentRequired':{'b':['a']},'dependentSchemas':{'a':{}}}",
         "{'a':1,'b':2}"},
        {"{'prefixItems':[{'type':'integer'}],'items':{'type':'array'},'contains':{'const':1},"
         "'minContains':1,'maxContains':2,'uniqueItems':true,'minItems':1,'maxItems':5}",
         "[1,[{'a':1}],[{'a':'x'}]]"},
        {"{'allOf':[{'anyOf':[{'properties':{'a':true}},false]}],'oneOf':[true,{'not':{}}],"
         "'if':{'required':['a']},'then':{},'else':false,'unevaluatedProperties':false}",
         "{'a':null}"},
        {"{'$schema':'https://json-schema.org/draft/2020-12/schema','$id':'a','$ref':'#n','$defs':"
         "{'a/b':{'$anchor':'n','prefixItems':[{'$ref':'#/$defs/a~1b'}]}},'unevaluatedItems':{}}",
         "[[[]],1]"},
    };

    for (size_t i = 0; i < ARRAY_LEN(pairs); i++) {
        seed_json(pairs[i][0]);
        seed_number(0, 1);
        seed_json(pairs[i][1]);
        seed_end();
    }
}
