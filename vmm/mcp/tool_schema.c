#include "vmm/mcp/tool_schema.h"

#include <stdarg.h>
#include <string.h>

#include "vmm/base/buffer.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/mcp/portable_pattern.h"
#include "vmm/protocol/guest_text.h"

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})
/* What Claude takes as the name of an argument. */
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-"
#define NAME_SIZE_MAX 64
/* A double holds every number that is written this briefly, and is below 10 to this power. */
#define EXACT_DIGITS 15
#define EXACT_BELOW 1e15

/* A part of the source that references lead to. */
struct definition {
    json_object *source;
    const char *name;
};

/* Other threads read the source too. So it is never referenced or formatted, only copied. */
struct publisher {
    const struct schema *schema;
    enum schema_use use;
    const char *root;         /* the reference that leads to the published schema itself */
    json_object *definitions; /* the published "$defs" */
    struct lh_table *names;   /* of those, by the address of their source */
    struct buffer queue;      /* of struct definition */
};

static json_object *publish(struct publisher *p, json_object *source, bool is_arguments);

bool mcp_schema_is_object(const struct schema *schema)
{
    const char *type = json_get_text(schema_source(schema), "type");

    return type && !strcmp(type, "object");
}

static bool has(json_object *object, const char *key)
{
    return json_object_object_get_ex(object, key, NULL);
}

/* Returns a member, borrowed. If it is absent, it first becomes an empty one of that type. */
static json_object *member(json_object *object, const char *key, json_type type)
{
    if (!has(object, key))
        json_set(object, key, type == json_type_array ? json_new_array() : json_new_object());
    return json_object_object_get(object, key);
}

static bool is_plain_name(const char *name)
{
    return *name && !name[strspn(name, NAME_CHARACTERS)] && strlen(name) <= NAME_SIZE_MAX;
}

/* Returns the name of a definition, which keeps the `wanted` one (or NULL) if it can. */
static const char *define(struct publisher *p, json_object *source, const char *wanted)
{
    void *known;

    if (lh_table_lookup_ex(p->names, source, &known))
        return known;
    SCOPED_FREE char *name = text_copy(wanted && is_plain_name(wanted) ? wanted : NULL);
    for (size_t i = p->queue.size / sizeof(struct definition);
         !name || has(p->definitions, name);) {
        free(name);
        name = text_format("part%zu", ++i);
    }
    json_set(p->definitions, name, NULL);
    const struct definition definition = {
        source, lh_entry_k(lh_table_lookup_entry(json_object_get_object(p->definitions), name))};
    buffer_append(&p->queue, &definition, sizeof(definition));
    memory_require(lh_table_insert(p->names, source, definition.name) == 0);
    return definition.name;
}

/* Whether a client that reads numbers as doubles gets the same `value`, which is a copy. */
static bool is_exact(json_object *value)
{
    bool exact = true;

    if (json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double))
        return strlen(json_object_get_string(value)) <= EXACT_DIGITS &&
               json_object_get_double(value) < EXACT_BELOW &&
               json_object_get_double(value) > -EXACT_BELOW;
    if (json_object_is_type(value, json_type_object)) {
        json_object_object_foreach (value, name, each) {
            (void)name;
            exact = exact && is_exact(each);
        }
    }
    for (size_t i = 0; json_object_is_type(value, json_type_array) && i < json_length(value); i++)
        exact = exact && is_exact(json_object_array_get_idx(value, i));
    return exact;
}

/* Whether a keyword that holds no schema can be published with its `value`, which is a copy. */
static bool is_read_alike(const struct publisher *p, const char *key, json_object *value)
{
    if (text_list_has(WORDS("type", "title", "description", "default", "examples", "deprecated",
                            "readOnly", "writeOnly", "contentEncoding", "contentMediaType"),
                      key))
        return true;
    if (!strcmp(key, "enum"))
        return json_length(value) > 0 && is_exact(value);
    if (text_list_has(WORDS("const", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum",
                            "minLength", "maxLength", "minItems", "maxItems", "minProperties",
                            "maxProperties"),
                      key))
        return is_exact(value);
    if (!strcmp(key, "pattern"))
        return json_text(value) && pattern_is_portable(json_text(value));
    /* Clients judge these otherwise. That matters only for a result, when the tool has run. */
    return p->use == SCHEMA_OF_INPUT &&
           text_list_has(WORDS("format", "multipleOf", "uniqueItems"), key);
}

/* Ajv finds these names in every object, since they are in JavaScript's prototype. */
static bool may_name(const struct publisher *p, const char *name, bool is_arguments)
{
    if (is_arguments)
        return is_plain_name(name);
    return p->use == SCHEMA_OF_INPUT ||
           !text_list_has(WORDS("constructor", "toString", "toLocaleString", "valueOf",
                                "hasOwnProperty", "isPrototypeOf", "propertyIsEnumerable",
                                "__proto__"),
                          name);
}

static void publish_properties(struct publisher *p, json_object *source, bool is_arguments,
                               json_object *out, json_object *rest)
{
    json_object *properties = member(out, "properties", json_type_object);

    json_object_object_foreach (source, name, property) {
        if (may_name(p, name, is_arguments))
            json_set(properties, name, publish(p, property, false));
        else
            json_set(member(rest, "properties", json_type_object), name, json_copy(property));
    }
}

static json_object *publish_each(struct publisher *p, json_object *sources)
{
    json_object *list = json_new_array();

    for (size_t i = 0; i < json_length(sources); i++)
        json_append(list, publish(p, json_object_array_get_idx(sources, i), false));
    return list;
}

/* Python's client refuses a name that is there twice. */
static json_object *publish_names(json_object *names)
{
    SCOPED_JSON json_object *seen = json_new_object();
    json_object *list = json_new_array();

    for (size_t i = 0; i < json_length(names); i++) {
        const char *name = json_text(json_object_array_get_idx(names, i));
        if (!has(seen, name))
            json_append_text(list, name);
        json_set(seen, name, NULL);
    }
    return list;
}

static json_object *publish_reference(struct publisher *p, json_object *reference)
{
    json_object *target = schema_look_up(p->schema, json_text(reference));
    SCOPED_FREE char *text = target == schema_source(p->schema)
                                 ? text_copy(p->root)
                                 : text_format("#/$defs/%s", define(p, target, NULL));

    return json_object_new_string(text);
}

/* For a keyword that applies other schemas to the value itself. Returns false if it is left out.
 * Looser branches may overlap, so "oneOf" becomes "anyOf". */
static bool publish_combination(struct publisher *p, json_object *source, const char *key,
                                json_object *out)
{
    json_object *value = json_object_object_get(source, key);

    if (!strcmp(key, "$ref"))
        json_set(out, key, publish_reference(p, value));
    else if (!strcmp(key, "allOf") || !strcmp(key, "anyOf"))
        json_set(out, key, publish_each(p, value));
    else if (!strcmp(key, "oneOf") && !has(source, "anyOf"))
        json_set(out, "anyOf", publish_each(p, value));
    else
        return false;
    return true;
}

/* Puts one of the source's keywords in `out`, or else quotes it in `rest`. */
static void publish_keyword(struct publisher *p, json_object *source, const char *key,
                            bool is_arguments, json_object *out, json_object *rest)
{
    json_object *value = json_object_object_get(source, key);

    if (text_list_has(WORDS("$schema", "$id", "$anchor", "$defs", "definitions", "$comment",
                            "discriminator", "additionalProperties"),
                      key))
        return;
    if (!strcmp(key, "properties")) {
        publish_properties(p, value, is_arguments, out, rest);
    } else if (!strcmp(key, "required")) {
        json_set(out, key, publish_names(value));
    } else if (!strcmp(key, "items") && !has(source, "prefixItems")) {
        json_set(out, key, publish(p, value, false));
    } else if (is_arguments || !publish_combination(p, source, key, out)) {
        json_object *copy = json_copy(value);
        const bool is_refused = is_arguments && text_list_has(WORDS("enum", "const"), key);
        json_set(!is_refused && is_read_alike(p, key, copy) ? out : rest, key, copy);
    }
}

/* This keyword would also apply to the properties that have been left out. */
static void publish_additional(struct publisher *p, json_object *source, json_object *out,
                               json_object *rest)
{
    const char *key = "additionalProperties";
    json_object *value = json_object_object_get(source, key);

    if (has(rest, "patternProperties") || has(rest, "properties")) {
        json_set_flag(out, key, true);
        if (value)
            json_set(rest, key, json_copy(value));
    } else if (json_object_is_type(value, json_type_boolean)) {
        json_set(out, key, json_copy(value));
    } else if (value) {
        json_set(out, key, publish(p, value, false));
    }
}

static bool allows_type(json_object *schema, const char *name)
{
    json_object *type = json_object_object_get(schema, "type");

    for (size_t i = 0; json_object_is_type(type, json_type_array) && i < json_length(type); i++) {
        if (!strcmp(json_text(json_object_array_get_idx(type, i)), name))
            return true;
    }
    return json_text(type) && !strcmp(json_text(type), name);
}

/* OpenAI refuses an object with no "properties", and an array with no "items". Some clients take
 * empty "properties" to allow none, unless they are told. */
static void fill_gaps(json_object *schema)
{
    if (allows_type(schema, "object") && !has(schema, "properties")) {
        json_set(schema, "properties", json_new_object());
        if (!has(schema, "additionalProperties"))
            json_set_flag(schema, "additionalProperties", true);
    }
    if (allows_type(schema, "array") && !has(schema, "items"))
        json_set(schema, "items", json_new_object());
}

/* Gathers the properties of the branches of a top-level combination. */
struct gathering {
    struct publisher *publisher;
    struct lh_table *visited;
    json_object *choices; /* by name: an object of its published schemas, by their text */
};

static void gather(struct gathering *g, json_object *source)
{
    json_object *properties = json_get(source, "properties", json_type_object);
    const char *reference = json_get_text(source, "$ref");

    if (!source || lh_table_lookup_ex(g->visited, source, NULL))
        return;
    memory_require(lh_table_insert(g->visited, source, NULL) == 0);
    if (properties && source != schema_source(g->publisher->schema)) {
        json_object_object_foreach (properties, name, property) {
            json_object *choice = publish(g->publisher, property, false);
            json_set(member(g->choices, name, json_type_object), json_format(choice, false, NULL),
                     choice);
        }
    }
    for (const char *const *key = WORDS("allOf", "anyOf", "oneOf"); *key; key++) {
        json_object *branches = json_get(source, *key, json_type_array);
        for (size_t i = 0; i < json_length(branches); i++)
            gather(g, json_object_array_get_idx(branches, i));
    }
    gather(g, json_get(source, "then", json_type_object));
    gather(g, json_get(source, "else", json_type_object));
    gather(g, reference ? schema_look_up(g->publisher->schema, reference) : NULL);
}

static json_object *any_of(json_object *choices)
{
    SCOPED_JSON json_object *list = json_new_array();

    json_object_object_foreach (choices, text, choice) {
        (void)text;
        json_append(list, json_object_get(choice));
    }
    if (json_length(list) == 1)
        return json_object_get(json_object_array_get_idx(list, 0));
    json_object *schema = json_new_object();
    json_set(schema, "anyOf", TAKE(list));
    return schema;
}

/* No combination may be at the top of a tool's arguments. A model must still see what its branches
 * take, so their properties join the schema's own. */
static void flatten(struct publisher *p, json_object *source, json_object *out)
{
    SCOPED_JSON json_object *choices = json_new_object();
    struct gathering g = {p, lh_kptr_table_new(16, NULL), choices};

    memory_require(g.visited);
    gather(&g, source);
    lh_table_free(g.visited);
    json_object_object_foreach (choices, name, each) {
        if (is_plain_name(name) && !has(member(out, "properties", json_type_object), name))
            json_set(json_object_object_get(out, "properties"), name, any_of(each));
    }
}

/* `is_arguments` is for the top of an "inputSchema". The result is never `true` or `false`, which
 * clients refuse. */
static json_object *publish(struct publisher *p, json_object *source, bool is_arguments)
{
    SCOPED_JSON json_object *rest = json_new_object();
    json_object *out = json_new_object();

    if (json_object_is_type(source, json_type_boolean)) {
        if (!json_object_get_boolean(source))
            json_set(out, "not", json_new_object());
        return out;
    }
    json_object_object_foreach (source, key, value) {
        (void)value;
        publish_keyword(p, source, key, is_arguments, out, rest);
    }
    publish_additional(p, source, out, rest);
    if (is_arguments &&
        (!has(source, "additionalProperties") || json_get_flag(source, "additionalProperties")))
        flatten(p, source, out);
    if (p->use == SCHEMA_OF_INPUT)
        fill_gaps(out);
    if (json_object_object_length(rest) > 0)
        mcp_schema_describe(out, "Must also match: %s", json_format(rest, false, NULL));
    return out;
}

/* The definitions go to `outer`, or for NULL to the result, since some models' APIs resolve
 * references only at the top. */
static json_object *publish_whole(const struct schema *schema, enum schema_use use,
                                  const char *root, json_object *outer)
{
    SCOPED_JSON json_object *definitions = json_new_object();
    struct publisher p = {schema, use, root, definitions, .names = lh_kptr_table_new(16, NULL)};
    json_object *source = schema_source(schema);
    struct definition next;

    memory_require(p.names);
    for (const char *const *key = WORDS("$defs", "definitions"); *key; key++) {
        json_object *given = json_get(source, *key, json_type_object);
        if (!given)
            continue;
        json_object_object_foreach (given, name, part) {
            define(&p, part, name);
        }
    }
    json_object *out = publish(&p, source, !outer && use == SCHEMA_OF_INPUT);
    for (size_t done = 0; done < p.queue.size; done += sizeof(next)) {
        memcpy(&next, p.queue.data + done, sizeof(next));
        json_set(definitions, next.name, publish(&p, next.source, false));
    }
    if (p.queue.size > 0)
        json_set(outer ?: out, "$defs", TAKE(definitions));
    lh_table_free(p.names);
    buffer_free(&p.queue);
    return out;
}

static json_object *any_object(void)
{
    json_object *schema = json_new_object();

    json_set_text(schema, "type", "object");
    fill_gaps(schema);
    return schema;
}

json_object *mcp_schema_publish(const struct schema *schema, enum schema_use use)
{
    return schema ? publish_whole(schema, use, "#", NULL) : any_object();
}

void mcp_schema_embed(json_object *outer, const char *name, const struct schema *schema,
                      enum schema_use use)
{
    SCOPED_FREE char *root = text_format("#/properties/%s", name);

    json_set(member(outer, "properties", json_type_object), name,
             schema ? publish_whole(schema, use, root, outer) : any_object());
}

json_object *mcp_schema_closed_object(void)
{
    json_object *schema = any_object();

    json_set_flag(schema, "additionalProperties", false);
    return schema;
}

json_object *mcp_schema_add(json_object *object, const char *name, const char *type)
{
    json_object *schema =
        member(member(object, "properties", json_type_object), name, json_type_object);

    json_set_text(schema, "type", type);
    return schema;
}

void mcp_schema_require(json_object *object, const char *name)
{
    json_append_text(member(object, "required", json_type_array), name);
}

void mcp_schema_describe(json_object *schema, const char *format, ...)
{
    const char *before = json_get_text(schema, "description");
    va_list args;

    va_start(args, format);
    SCOPED_FREE char *added = text_vformat(format, args);
    va_end(args);
    SCOPED_FREE char *text = text_format("%s%s%s", before ?: "", before ? " " : "", added);
    json_set(schema, "description", json_new_valid_text(text, strlen(text)));
}
