#include "vmm/mcp/tool_schema.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/memory.h"

/* Keywords whose values are data, and those whose keys are names rather than keywords. */
static const char *const data_keywords[] = {"const",    "enum",          "default",
                                            "examples", "discriminator", NULL};
static const char *const map_keywords[] = {"properties", "patternProperties", "dependentSchemas",
                                           "$defs",      "definitions",       NULL};
/* These move to the outer schema, since some models' APIs resolve references only at the top. */
static const char *const hoisted_keywords[] = {"$defs", "definitions", "$schema", NULL};

static bool is_among(const char *const *words, const char *word, size_t length)
{
    for (; *words; words++) {
        if (strlen(*words) == length && !strncmp(*words, word, length))
            return true;
    }
    return false;
}

bool mcp_schema_is_object(const struct schema *schema)
{
    const char *type = json_get_text(schema_source(schema), "type");

    return type && !strcmp(type, "object");
}

/* Clients refuse a tool list in which a property's schema is `true` or `false`. */
static json_object *as_object(json_object *schema)
{
    if (!json_object_is_type(schema, json_type_boolean))
        return json_object_get(schema);
    json_object *object = json_new_object();
    if (!json_object_get_boolean(schema))
        json_set(object, "not", json_new_object());
    return object;
}

json_object *mcp_schema_copy(const struct schema *schema)
{
    SCOPED_JSON json_object *copy = json_copy(schema_source(schema));
    json_object *properties = json_get(copy, "properties", json_type_object);

    if (properties) {
        json_object_object_foreach (properties, name, property) {
            json_set(properties, name, as_object(property));
        }
    }
    return as_object(copy);
}

/* A reference may begin with the schema's own "$id", and with nothing else before its '#'. */
static void move_reference(json_object *reference, const char *name)
{
    const char *mark = strchr(json_object_get_string(reference), '#');
    const char *target = mark ? mark + 1 : "";
    const bool is_anchor = *target && *target != '/';
    const bool stays =
        is_anchor || (*target && is_among(hoisted_keywords, target + 1, strcspn(target + 1, "/")));
    SCOPED_FREE char *moved =
        stays ? text_format("#%s", target) : text_format("#/properties/%s%s", name, target);

    memory_require(json_object_set_string(reference, moved));
}

static void move_references(json_object *value, bool is_map, const char *name)
{
    if (json_object_is_type(value, json_type_array)) {
        for (size_t i = 0; i < json_object_array_length(value); i++)
            move_references(json_object_array_get_idx(value, i), false, name);
    }
    if (!json_object_is_type(value, json_type_object))
        return;
    json_object_object_foreach (value, key, member) {
        if (is_map)
            move_references(member, false, name);
        else if (!strcmp(key, "$ref") && json_text(member))
            move_reference(member, name);
        else if (!is_among(data_keywords, key, strlen(key)))
            move_references(member, is_among(map_keywords, key, strlen(key)), name);
    }
}

void mcp_schema_embed(json_object *outer, const char *name, const struct schema *schema)
{
    json_object *inner = mcp_schema_copy(schema);
    json_object *member;

    move_references(inner, false, name);
    json_object_object_del(inner, "$id");
    for (const char *const *keyword = hoisted_keywords; *keyword; keyword++) {
        if (!json_object_object_get_ex(inner, *keyword, &member))
            continue;
        json_set(outer, *keyword, json_object_get(member));
        json_object_object_del(inner, *keyword);
    }
    json_set(json_get(outer, "properties", json_type_object), name, inner);
}
