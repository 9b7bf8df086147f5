#include "vmm/policy/schema/node.h"

#include <string.h>

enum kind kind_of(json_object *value)
{
    static const enum kind kinds[] = {
        [json_type_null] = KIND_NULL,     [json_type_boolean] = KIND_BOOLEAN,
        [json_type_double] = KIND_NUMBER, [json_type_int] = KIND_NUMBER,
        [json_type_object] = KIND_OBJECT, [json_type_array] = KIND_ARRAY,
        [json_type_string] = KIND_STRING,
    };

    return kinds[json_object_get_type(value)];
}

size_t count_of(json_object *container)
{
    return kind_of(container) == KIND_ARRAY ? json_object_array_length(container)
                                            : (size_t)json_object_object_length(container);
}

const struct rule *node_rule(const struct node *node, const char *keyword)
{
    for (size_t i = 0; i < node->rule_count; i++) {
        if (!strcmp(node->rules[i].keyword->name, keyword))
            return &node->rules[i];
    }
    return NULL;
}

json_object *schema_source(const struct schema *schema)
{
    return schema->source;
}

static void rule_free(struct rule *rule)
{
    for (size_t i = 0; i < rule->branch_count; i++)
        pattern_free(rule->branches[i].pattern);
    free(rule->branches);
    pattern_free(rule->pattern);
    json_object_put(rule->strings);
}

void schema_free(struct schema **schema)
{
    if (!*schema)
        return;
    for (struct node *node = (*schema)->nodes, *next; node; node = next) {
        next = node->next;
        for (size_t i = 0; i < node->rule_count; i++)
            rule_free(&node->rules[i]);
        free(node->rules);
        free(node);
    }
    json_object_put((*schema)->anchors);
    json_object_put((*schema)->source);
    free(TAKE(*schema));
}
