/* Turns a schema into nodes, and finds everything that is wrong with it. */
#include <ctype.h>
#include <json-c/linkhash.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/policy/schema/node.h"

/* The longest chain of subschemas that apply to the same value, as through $ref or allOf. */
#define CHAIN_MAX 200

struct compiler {
    struct schema *schema;
    struct lh_table *nodes; /* by their source values */
    struct faults *faults;
};

static struct node *compile_node(struct compiler *c, json_object *source, unsigned line);

static bool require(struct compiler *c, const struct rule *rule, bool holds, const char *what)
{
    if (!holds)
        faults_add(c->faults, rule->line, "\"%s\" must be %s", rule->keyword->name, what);
    return holds;
}

static unsigned kind_named(json_object *value)
{
    static const char *const names[] = {"null",  "boolean", "number", "string",
                                        "array", "object",  "integer"};
    const char *name = json_text(value);

    for (unsigned i = 0; name && i < ARRAY_LEN(names); i++) {
        if (!strcmp(name, names[i]))
            return 1U << i;
    }
    return 0;
}

static void compile_types(struct compiler *c, struct rule *rule)
{
    bool valid = true;

    rule->number = kind_named(rule->value);
    for (size_t i = 0; kind_of(rule->value) == KIND_ARRAY && i < count_of(rule->value); i++) {
        unsigned kind = kind_named(json_object_array_get_idx(rule->value, i));
        valid = valid && kind != 0 && !(rule->number & kind);
        rule->number |= kind;
    }
    require(
        c, rule, valid && rule->number != 0,
        "null, boolean, integer, number, string, array or object (in quotes), or a list of them");
}

static void compile_number(struct compiler *c, struct rule *rule)
{
    struct decimal number;

    if (!require(c, rule, decimal_is_number(rule->value), "a number"))
        return;
    decimal_read(&number, rule->value);
    if (rule->keyword->syntax == SYNTAX_DIVISOR)
        require(c, rule, number.sign > 0 && number.count <= DECIMAL_DIVISOR_DIGITS,
                "above 0, with at most 18 significant digits");
    if (rule->keyword->syntax == SYNTAX_COUNT &&
        require(c, rule, number.sign >= 0 && number.exponent >= 0, "a whole number, 0 or more"))
        rule->number = (uint64_t)MIN(json_object_get_double(rule->value), 1e18);
}

static void compile_names(struct compiler *c, const struct rule *rule, json_object *names)
{
    bool valid = kind_of(names) == KIND_ARRAY;

    for (size_t i = 0; valid && i < count_of(names); i++)
        valid = json_text(json_object_array_get_idx(names, i)) != NULL;
    require(c, rule, valid,
            names == rule->value ? "a list of property names" : "an object of lists of names");
}

static void compile_enum(struct compiler *c, struct rule *rule)
{
    if (!require(c, rule, kind_of(rule->value) == KIND_ARRAY, "a list"))
        return;
    rule->strings = json_new_object();
    for (size_t i = 0; i < count_of(rule->value); i++) {
        const char *text = json_text(json_object_array_get_idx(rule->value, i));
        if (text)
            json_set(rule->strings, text, NULL);
    }
}

static struct pattern *compile_pattern(struct compiler *c, const char *text, size_t size,
                                       unsigned line)
{
    struct error err;
    struct pattern *pattern = pattern_compile(text, size, &err);

    if (!pattern)
        faults_add(c->faults, line, "the pattern \"%.200s\" cannot be used: %s", text, err.message);
    return pattern;
}

static void compile_list(struct compiler *c, struct rule *rule)
{
    if (!require(c, rule, kind_of(rule->value) == KIND_ARRAY && count_of(rule->value) > 0,
                 "a list of one or more schemas"))
        return;
    rule->branch_count = count_of(rule->value);
    rule->branches = memory_new(rule->branch_count, sizeof(*rule->branches));
    for (size_t i = 0; i < rule->branch_count; i++)
        rule->branches[i].node = compile_node(c, json_object_array_get_idx(rule->value, i),
                                              document_item_line(rule->value, i));
}

static void compile_map(struct compiler *c, struct rule *rule)
{
    if (!require(c, rule, kind_of(rule->value) == KIND_OBJECT, "an object"))
        return;
    rule->branches = memory_new(count_of(rule->value), sizeof(*rule->branches));
    rule->strings = json_new_object();
    json_object_object_foreach (rule->value, name, member) {
        unsigned line = document_key_line(rule->value, name);
        if (rule->keyword->syntax == SYNTAX_NAMES_BY_NAME) {
            compile_names(c, rule, member);
            continue;
        }
        json_set_int(rule->strings, name, (int64_t)rule->branch_count);
        struct branch *branch = &rule->branches[rule->branch_count++];
        branch->name = name;
        branch->node = compile_node(c, member, line);
        if (rule->keyword->syntax == SYNTAX_SCHEMAS_BY_PATTERN)
            branch->pattern = compile_pattern(c, name, strlen(name), line);
    }
}

/* Draft 7 is accepted because Zod 3 declares it. Its keywords that differ from 2020-12 are refused
 * individually. */
static bool is_known_dialect(const char *uri)
{
    static const char *const known[] = {"https://json-schema.org/draft/2020-12/schema",
                                        "http://json-schema.org/draft-07/schema"};

    for (size_t i = 0; i < ARRAY_LEN(known); i++) {
        size_t length = strlen(known[i]);
        if (!strncmp(uri, known[i], length) && (!uri[length] || !strcmp(uri + length, "#")))
            return true;
    }
    return false;
}

static void compile_format(struct compiler *c, struct rule *rule, json_object *source)
{
    const char *name = json_text(rule->value);

    rule->format = format_find(name);
    if (!rule->format)
        faults_note(c->faults, rule->line, "the format \"%.100s\" is not checked: %s", name,
                    json_get(source, "pattern", json_type_string)
                        ? "only the \"pattern\" beside it is"
                        : "add a \"pattern\", or bounds for a number");
}

static void compile_text(struct compiler *c, struct rule *rule, json_object *source)
{
    enum syntax syntax = rule->keyword->syntax;

    if (!require(c, rule, kind_of(rule->value) == KIND_STRING, "a string"))
        return;
    const char *text = json_object_get_string(rule->value);
    if (syntax == SYNTAX_PATTERN)
        rule->pattern =
            compile_pattern(c, text, (size_t)json_object_get_string_len(rule->value), rule->line);
    if (syntax == SYNTAX_DIALECT)
        require(c, rule, is_known_dialect(text), "https://json-schema.org/draft/2020-12/schema");
    if (syntax == SYNTAX_ID)
        require(c, rule, source == c->schema->source, "at the top of the schema only");
    if (syntax == SYNTAX_ANCHOR &&
        require(c, rule, !json_object_object_get_ex(c->schema->anchors, text, NULL), "unique"))
        json_set(c->schema->anchors, text, json_object_get(source));
    if (syntax == SYNTAX_FORMAT && require(c, rule, json_text(rule->value), "a string with no NUL"))
        compile_format(c, rule, source);
}

static void compile_rule(struct compiler *c, struct rule *rule, json_object *source)
{
    switch (rule->keyword->syntax) {
    case SYNTAX_ANY:
        break;
    case SYNTAX_FLAG:
        require(c, rule, kind_of(rule->value) == KIND_BOOLEAN, "true or false");
        break;
    case SYNTAX_ARRAY:
        require(c, rule, kind_of(rule->value) == KIND_ARRAY, "a list");
        break;
    case SYNTAX_OBJECT:
        require(c, rule, kind_of(rule->value) == KIND_OBJECT, "an object");
        break;
    case SYNTAX_NUMBER:
    case SYNTAX_DIVISOR:
    case SYNTAX_COUNT:
        compile_number(c, rule);
        break;
    case SYNTAX_TYPES:
        compile_types(c, rule);
        break;
    case SYNTAX_ENUM:
        compile_enum(c, rule);
        break;
    case SYNTAX_NAMES:
        compile_names(c, rule, rule->value);
        break;
    case SYNTAX_SCHEMA:
        rule->branches = memory_new(1, sizeof(*rule->branches));
        rule->branches[rule->branch_count++].node = compile_node(c, rule->value, rule->line);
        break;
    case SYNTAX_SCHEMAS:
        compile_list(c, rule);
        break;
    case SYNTAX_NAMES_BY_NAME:
    case SYNTAX_SCHEMAS_BY_NAME:
    case SYNTAX_SCHEMAS_BY_PATTERN:
        compile_map(c, rule);
        break;
    default:
        compile_text(c, rule, source);
    }
}

static void refuse_keyword(struct compiler *c, json_object *source, const char *name)
{
    /* From other dialects, and what Pydantic emits for a bound on a union or after a validator. */
    static const char *const others[][2] = {
        {"gt", "\"exclusiveMinimum\""},
        {"ge", "\"minimum\""},
        {"lt", "\"exclusiveMaximum\""},
        {"le", "\"maximum\""},
        {"multiple_of", "\"multipleOf\""},
        {"nullable", "\"null\" in a list of types"},
        {"example", "\"examples\""},
        {"additionalItems", "\"items\" beside \"prefixItems\""},
        {"dependencies", "\"dependentRequired\" or \"dependentSchemas\""},
    };
    const char *instead = "";

    for (size_t i = 0; i < ARRAY_LEN(others); i++)
        instead = strcmp(name, others[i][0]) ? instead : others[i][1];
    faults_add(c->faults, document_key_line(source, name),
               "the schema keyword \"%s\" is not supported%s%s", name, *instead ? ": use " : "",
               instead);
}

static void compile_object(struct compiler *c, struct node *node, json_object *source)
{
    node->rules = memory_new(count_of(source), sizeof(*node->rules));
    for (const struct keyword *keyword = schema_keywords;
         keyword->name && node->rule_count < count_of(source); keyword++) {
        json_object *value;
        if (!json_object_object_get_ex(source, keyword->name, &value))
            continue;
        struct rule *rule = &node->rules[node->rule_count++];
        *rule =
            (struct rule){keyword, node, value, .line = document_key_line(source, keyword->name)};
        compile_rule(c, rule, source);
        node->needs_seen |=
            keyword->test == test_unevaluated_items || keyword->test == test_unevaluated_properties;
    }
    json_object_object_foreach (source, name, member) {
        (void)member;
        if (!node_rule(node, name))
            refuse_keyword(c, source, name);
    }
}

static struct node *compile_node(struct compiler *c, json_object *source, unsigned line)
{
    struct node *node = memory_new(1, sizeof(*node));

    node->next = c->schema->nodes;
    c->schema->nodes = node;
    if (source)
        memory_require(lh_table_insert(c->nodes, source, node) == 0);
    if (kind_of(source) == KIND_OBJECT)
        compile_object(c, node, source);
    else if (kind_of(source) == KIND_BOOLEAN)
        node->refuses_all = !json_object_get_boolean(source);
    else
        faults_add(c->faults, line, "a schema must be an object, true or false%s",
                   kind_of(source) == KIND_ARRAY ? " (a tuple takes \"prefixItems\")" : "");
    return node;
}

json_object *schema_look_up(const struct schema *schema, const char *reference)
{
    const char *id = json_get_text(schema->source, "$id");
    json_object *target = NULL;
    size_t size = 0;

    if (id && !strncmp(reference, id, strcspn(id, "#")))
        reference += strcspn(id, "#");
    if (*reference && *reference++ != '#')
        return NULL;
    SCOPED_FREE char *fragment = memory_new(strlen(reference) + 1, 1);
    for (const char *at = reference; *at; at++) {
        if (*at == '%' && isxdigit((unsigned char)at[1]) && isxdigit((unsigned char)at[2])) {
            fragment[size++] = (char)strtol((char[]){at[1], at[2], '\0'}, NULL, 16);
            at += 2;
        } else {
            fragment[size++] = *at;
        }
    }
    if (strlen(fragment) != size)
        return NULL;
    if (*fragment && *fragment != '/')
        return json_get(schema->anchors, fragment, json_type_object);
    return json_pointer_get(schema->source, fragment, &target) == 0 ? target : NULL;
}

static void resolve(struct compiler *c, struct rule *rule)
{
    const char *reference = json_text(rule->value);
    json_object *target = reference ? schema_look_up(c->schema, reference) : NULL;
    void *node = NULL;

    if (target && lh_table_lookup_ex(c->nodes, target, &node)) {
        rule->branches = memory_new(1, sizeof(*rule->branches));
        rule->branches[rule->branch_count++].node = node;
    } else if (kind_of(rule->value) == KIND_STRING) {
        faults_add(c->faults, rule->line,
                   "\"$ref\" must name a part of this same schema, and \"%.200s\" does not",
                   json_object_get_string(rule->value));
    }
}

/* Reports cycles that do not descend into the value, since checking one would never finish. */
static void find_loops(struct compiler *c, struct node *node, unsigned depth)
{
    node->visit = VISITING;
    for (size_t i = 0; i < node->rule_count; i++) {
        const struct rule *rule = &node->rules[i];
        for (size_t j = 0; rule->keyword->in_place && j < rule->branch_count; j++) {
            struct node *next = rule->branches[j].node;
            if (next->visit == VISITING)
                faults_add(c->faults, rule->line, "\"%s\" makes an endless loop",
                           rule->keyword->name);
            else if (next->visit == UNVISITED &&
                     require(c, rule, depth < CHAIN_MAX, "in a chain of at most 200 schemas"))
                find_loops(c, next, depth + 1);
        }
    }
    node->visit = VISITED;
}

struct schema *schema_compile(json_object *source, unsigned line, struct faults *faults)
{
    SCOPED_SCHEMA struct schema *schema = memory_new(1, sizeof(*schema));
    struct compiler c = {schema, lh_kptr_table_new(16, NULL), faults};
    size_t errors = faults->errors;

    memory_require(c.nodes);
    schema->source = json_object_get(source);
    schema->anchors = json_new_object();
    schema->root = compile_node(&c, source, line);
    for (struct node *node = schema->nodes; node; node = node->next) {
        for (size_t i = 0; i < node->rule_count; i++) {
            if (node->rules[i].keyword->syntax == SYNTAX_REFERENCE)
                resolve(&c, &node->rules[i]);
        }
    }
    for (struct node *node = schema->nodes; node; node = node->next) {
        if (node->visit == UNVISITED)
            find_loops(&c, node, 0);
    }
    lh_table_free(c.nodes);
    return faults->errors == errors ? TAKE(schema) : NULL;
}
