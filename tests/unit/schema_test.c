/* Schemas and values here are written with ' for ". */
#include "tests/unit/unit.h"
#include "vmm/base/buffer.h"
#include "vmm/policy/schema/schema.h"

static char *requote(const char *text)
{
    char *copy = strdup(text);

    for (char *at = copy; (at = strchr(at, '\''));)
        *at = '"';
    return copy;
}

static struct schema *compile(const char *text, struct faults *faults)
{
    SCOPED_FREE char *quoted = requote(text);
    SCOPED_JSON json_object *source = NULL;

    assert_int_equal(document_parse_source(quoted, strlen(quoted), &source, faults), 0);
    return schema_compile(source, 1, faults);
}

static json_object *parse(const char *text)
{
    SCOPED_FREE char *quoted = requote(text);
    json_object *value;
    struct error err;

    assert_int_equal(document_parse(quoted, strlen(quoted), &value, &err), 0);
    return value;
}

static int check(const char *schema_text, json_object *value, struct error *err)
{
    SCOPED_FAULTS struct faults faults = {0};
    SCOPED_SCHEMA struct schema *schema = compile(schema_text, &faults);

    if (!schema)
        assert_string_equal(schema_text, faults.items[0].message);
    return schema_check(schema, value, SCHEMA_QUOTE_NOTHING, err);
}

/* Each row is a schema, a list of values that pass, and a list of values that fail. */
static void assert_verdicts(const char *const rows[][3], size_t count)
{
    for (size_t row = 0; row < count; row++) {
        for (int fails = 0; fails <= 1; fails++) {
            SCOPED_JSON json_object *values = parse(rows[row][1 + fails]);
            for (size_t i = 0; i < json_object_array_length(values); i++) {
                json_object *value = json_object_array_get_idx(values, i);
                struct error err = {0};
                if (check(rows[row][0], value, &err) != -fails)
                    assert_string_equal(rows[row][0], json_format(value, false, NULL));
                if (fails)
                    assert_int_equal(err.code, ERROR_SCHEMA_MISMATCH);
            }
        }
    }
}

static void numbers_are_exact(void **state UNUSED)
{
    static const char *const rows[][3] = {
        {"{'type':'integer'}", "[1,1.0,-0.0,1e2,1.5e1,123456789012345678901234567890]",
         "[1.5,15e-1,'1',true,null,1.0000000000000000001]"},
        {"{'multipleOf':0.01}", "[0,19.99,0.07,-1210,1e300,'x']", "[0.001,0.30000000000000004]"},
        {"{'multipleOf':3}", "[9007199254740993,3e30,6.0]", "[9007199254740992,1e30,1.5]"},
        {"{'multipleOf':250}", "[1000,1e3]", "[100,25]"},
        {"{'maximum':9007199254740992}", "[9007199254740992.0]", "[9007199254740993,1e19]"},
        {"{'minimum':-1.5,'exclusiveMaximum':100}", "[-1.5,-1,99.99999999999999]",
         "[-1.51,-10,100,1e2,99.9999999999999999999]"},
        {"{'exclusiveMinimum':0}", "[5e-324]", "[0,-0,-0.0]"},
        {"{'not':{'const':1}}", "[1.0000001,true]", "[1,1.0,1.00000000000000000001]"},
        {"{'enum':[0,'a',[1,{'b':2,'c':null}],'x\\u0000y']}",
         "[0.0,'a',[1.0,{'c':null,'b':2}],'x\\u0000y']",
         "[false,'a\\u0000','x',[1,{'b':2,'d':null}],null]"},
        {"{'const':null}", "[null]", "[0,'',false]"},
        {"{'uniqueItems':true}",
         "[[1,true,'1',[1],{'a':1},{'b':1}],[9007199254740993,9007199254740992]]",
         "[[1,2,1.0],[{'a':1,'b':2},{'a':0,'c':1},{'b':2,'a':1}],[null,null]]"},
    };

    assert_verdicts(rows, ARRAY_LEN(rows));
}

static void strings_follow_unicode_and_ecma_262(void **state UNUSED)
{
    static const char *const rows[][3] = {
        {"{'minLength':2,'maxLength':2.0}", "['\\ud83d\\ude00\\u00e9','a\\u0000',7]",
         "['\\ud83d\\ude00','a\\u0000b']"},
        {"{'pattern':'b+'}", "['abc','\\u0000b']", "['ac']"},
        {"{'pattern':'^a$'}", "['a']", "['a\\n','\\na','a\\u0000']"},
        {"{'pattern':'^.$'}", "['\\ud83d\\ude00','\\u0085']", "['\\n','\\r','\\u2028']"},
        {"{'pattern':'^\\\\d\\\\w$'}", "['1_']", "['\\u0661a','1\\u00e9']"},
        {"{'pattern':'^\\\\s[\\\\S]$'}", "['\\ufeffa','\\u00a0\\u0085']",
         "['\\u0085a',' \\u3000']"},
        {"{'pattern':'^\\\\p{Letter}\\\\p{Script=Greek}\\\\P{gc=Nd}$'}", "['\\u00e9\\u03b1x']",
         "['1\\u03b1x','aax','a\\u03b11']"},
        {"{'pattern':'^\\\\uD83D\\\\uDE00\\\\u{41}\\\\cJ\\\\v$'}", "['\\ud83d\\ude00A\\n\\u000b']",
         "['\\ud83d\\ude00A\\n\\n']"},
        {"{'pattern':'^[^][\\\\w-.][[:a:]$'}", "['\\n-:','a.[']", "['a,a','aab']"},
        {"{'pattern':'^(?<q>a)?b\\\\k<q>\\\\1$'}", "['b','abaa']", "['ab']"},
        {"{'pattern':'^[^\\\\D\\\\p{L}][^\\\\W\\\\p{Lu}]$'}", "['1_']",
         "['\\ufeffa','1\\u2028','1A']"},
        {"{'pattern':'^a[]*$|[]'}", "['a']", "['ab','a]']"},
        {"{'format':'date'}", "['2026-01-31',7,null]", "['soon','2026-01-31\\u0000 and more']"},
        {"{'format':'colour'}", "['anything']", "[]"},
    };

    assert_verdicts(rows, ARRAY_LEN(rows));
}

static void subschemas_apply(void **state UNUSED)
{
    static const char *const rows[][3] = {
        {"false", "[]", "[null,{}]"},
        {"{'properties':{'a':{'type':'null'}},'patternProperties':{'^x':{'minimum':1}},'"
         "additionalProperties':false,'required':['a']}",
         "[{'a':null,'x1':1},[]]", "[{},{'a':1},{'a':null,'x':0},{'a':null,'b':1}]"},
        {"{'propertyNames':{'maxLength':1},'maxProperties':2,'dependentRequired':{'a':['b']},'"
         "dependentSchemas':{'c':{'minProperties':2}}}",
         "[{'a':1,'b':1},{'d':1}]", "[{'dd':1},{'a':1},{'c':1},{'d':1,'e':1,'f':1}]"},
        {"{'prefixItems':[{'const':0}],'items':{'type':'string'},'minItems':1}", "[[0],[0,'a']]",
         "[[],['a'],[0,0]]"},
        {"{'contains':{'const':1},'minContains':2,'maxContains':3}", "[[1,0,1]]",
         "[[1],[1,1,1,1]]"},
        {"{'contains':false,'minContains':0}", "[[],[1]]", "[]"},
        {"{'oneOf':[{'multipleOf':2},{'multipleOf':3}]}", "[2,3]", "[5,6]"},
        {"{'if':{'minimum':0},'then':{'maximum':5},'else':{'const':-9}}", "[5,-9]", "[6,-1]"},
        {"{'anyOf':[{'properties':{'a':{'const':1}}},{'properties':{'b':true}}],'"
         "unevaluatedProperties':false}",
         "[{'a':1,'b':2}]", "[{'a':2},{'c':1}]"},
        {"{'properties':{'a':true},'allOf':[{'unevaluatedProperties':false}]}", "[{}]",
         "[{'a':1}]"},
        {"{'prefixItems':[true],'contains':{'const':7},'unevaluatedItems':false}", "[[0,7,7]]",
         "[[0,7,8]]"},
        {"{'$defs':{'a/b~ c':{'type':'integer'}},'$ref':'#/$defs/a~1b~0%20c','minimum':1}", "[1]",
         "[0,'a']"},
        {"{'$id':'urn:x','$defs':{'n':{'$anchor':'n','type':'array','items':{'$ref':'urn:x#'}}},'$"
         "ref':'#n'}",
         "[[[],[[]]]]", "[[[1]]]"},
    };

    assert_verdicts(rows, ARRAY_LEN(rows));
}

static void what_is_not_supported_is_refused(void **state UNUSED)
{
    static const char *const rows[][2] = {
        {"{'properties':{'a':{'maxlength':1}}}", "\"maxlength\" is not supported"},
        {"{'$defs':{'unused':{'$dynamicRef':'#a'}}}", "\"$dynamicRef\" is not supported"},
        {"{'$ref':'https://example.org/s'}", "same schema"},
        {"{'$ref':'#/default','default':{'nullable':1}}", "same schema"},
        {"{'$ref':'#/allOf/1','allOf':[true]}", "same schema"},
        {"{'$ref':'#'}", "endless"},
        {"{'$defs':{'a':{'not':{'anyOf':[{'$ref':'#/$defs/a'}]}}}}", "endless"},
        {"{'items':[{}]}", "prefixItems"},
        {"{'gt':0}", "use \"exclusiveMinimum\""},
        {"{'items':{'$id':'x'}}", "top"},
        {"{'$schema':'http://json-schema.org/draft-04/schema#'}", "2020-12"},
        {"{'exclusiveMinimum':true}", "a number"},
        {"{'multipleOf':0}", "above 0"},
        {"{'minLength':-1}", "whole"},
        {"{'type':'float'}", "integer"},
        {"{'type':[]}", "integer"},
        {"{'required':true}", "names"},
        {"{'anyOf':[]}", "one or more"},
        {"{'pattern':'('}", "parenthesis"},
        {"{'pattern':'a\\\\Z'}", "ECMA-262"},
        {"{'pattern':'(?i)a'}", "ECMA-262"},
        {"{'pattern':'a++'}", "ECMA-262"},
        {"{'patternProperties':{'(*ACCEPT)':true}}", "ECMA-262"},
    };

    for (size_t i = 0; i < ARRAY_LEN(rows); i++) {
        SCOPED_FAULTS struct faults faults = {0};
        assert_null(compile(rows[i][0], &faults));
        assert_contains(faults.items[0].message, rows[i][1]);
    }
}

static void a_failure_is_placed_in_the_schemas_own_words(void **state UNUSED)
{
    static const char *const rows[][3] = {
        {"{'properties':{'a':{'items':{'maxLength':2}}}}", "{'a':['','SECRET']}",
         "/a/1 fails \"maxLength\": 2"},
        {"{'enum':['a',[1.50]]}", "'SECRET'", "the top value fails \"enum\": [\"a\",[1.50]]"},
        {"{'additionalProperties':false}", "{'SECRET':1}",
         "/* is not allowed by \"additionalProperties\""},
        {"{'additionalProperties':{'anyOf':[{'required':['b']},{'type':'null'}]}}", "{'SECRET':{}}",
         "/* fails \"required\": it lacks \"b\""},
        {"{'propertyNames':{'const':'a'}}", "{'SECRET':1}",
         "the top value fails \"propertyNames\""},
    };

    for (size_t i = 0; i < ARRAY_LEN(rows); i++) {
        SCOPED_JSON json_object *value = parse(rows[i][1]);
        struct error err;
        assert_int_equal(check(rows[i][0], value, &err), -1);
        assert_string_equal(err.message, rows[i][2]);
    }
}

/* `open` many times, then `middle`, then `close` as many times. */
static json_object *nest(const char *open, const char *middle, const char *close, int times)
{
    SCOPED_BUFFER struct buffer text = {0};

    for (int i = -times; i <= times; i++)
        buffer_printf(&text, "%s", i < 0 ? open : i ? close : middle);
    return parse(text.data);
}

static void running_out_of_work_fails_even_under_not(void **state UNUSED)
{
    static char letters[100001];
    SCOPED_JSON json_object *deep = nest("[", "", "]", 60);
    struct error err;

    memset(letters, 'a', sizeof(letters) - 1);
    letters[sizeof(letters) - 2] = '!';
    SCOPED_JSON json_object *text = json_object_new_string(letters);
    assert_int_equal(check("{'not':{'pattern':'^(a+)+$'}}", text, &err), -1);
    assert_int_equal(err.code, ERROR_TOO_COMPLEX);
    assert_int_equal(check("{'not':{'pattern':'[ab]+[cd]'}}", text, &err), -1);
    assert_int_equal(err.code, ERROR_TOO_COMPLEX);
    assert_int_equal(check("{'items':{'allOf':[{'$ref':'#'},{'$ref':'#'}]}}", deep, &err), -1);
    assert_int_equal(err.code, ERROR_TOO_COMPLEX);
}

static void large_ordinary_values_fit_the_budget(void **state UNUSED)
{
    SCOPED_JSON json_object *tree = nest("{'next':", "{'tag':1}", ",'tag':2}", 60);
    SCOPED_JSON json_object *rows = json_new_array();
    struct error err;

    assert_int_equal(check("{'oneOf':[{'properties':{'next':{'$ref':'#'},'tag':{'const':1}}},"
                           "{'properties':{'next':{'$ref':'#'},'tag':{'const':2}}}]}",
                           tree, &err),
                     0);
    for (int64_t i = 0; i < 30000; i++) {
        json_object *row = json_new_object();
        json_set_int(row, "id", i * 7919 % 30011);
        json_append(rows, row);
    }
    assert_int_equal(check("{'uniqueItems':true}", rows, &err), 0);
    json_append(rows, parse("{'id':7919.0}"));
    assert_int_equal(check("{'uniqueItems':true}", rows, &err), -1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(numbers_are_exact),
        cmocka_unit_test(strings_follow_unicode_and_ecma_262),
        cmocka_unit_test(subschemas_apply),
        cmocka_unit_test(what_is_not_supported_is_refused),
        cmocka_unit_test(a_failure_is_placed_in_the_schemas_own_words),
        cmocka_unit_test(running_out_of_work_fails_even_under_not),
        cmocka_unit_test(large_ordinary_values_fit_the_budget),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
