/* Keywords that apply subschemas (Core, sections 10 and 11). */
#include <string.h>

#include "vmm/policy/schema/node.h"

bool test_all(struct check *check, const struct rule *rule, struct instance instance)
{
    for (size_t i = 0; i < rule->branch_count; i++) {
        if (!check_node(check, rule->branches[i].node, instance))
            return false;
    }
    return true;
}

/* If only one alternative accepts this type of value, as with an optional field, reports that
 * alternative's failure. It is more useful than a failure of the whole anyOf or oneOf. */
static bool explain_alternatives(struct check *check, const struct rule *rule,
                                 struct instance instance)
{
    const struct node *candidate = NULL;

    for (size_t i = 0; check->quiet == 0 && i < rule->branch_count; i++) {
        const struct rule *type = node_rule(rule->branches[i].node, "type");
        if (type && !test_type(check, type, instance))
            continue;
        if (candidate)
            return false;
        candidate = rule->branches[i].node;
    }
    if (candidate)
        check_node(check, candidate, instance);
    return false;
}

static size_t count_passes(struct check *check, const struct rule *rule, struct instance instance,
                           size_t enough)
{
    size_t passes = 0;

    for (size_t i = 0; i < rule->branch_count && passes < enough; i++)
        passes += check_quietly(check, rule->branches[i].node, instance);
    return passes;
}

bool test_any(struct check *check, const struct rule *rule, struct instance instance)
{
    return count_passes(check, rule, instance, instance.seen ? SIZE_MAX : 1) > 0 ||
           explain_alternatives(check, rule, instance);
}

bool test_one(struct check *check, const struct rule *rule, struct instance instance)
{
    size_t passes = count_passes(check, rule, instance, 2);

    return passes == 0 ? explain_alternatives(check, rule, instance) : passes == 1;
}

bool test_not(struct check *check, const struct rule *rule, struct instance instance)
{
    return !check_quietly(check, rule->branches->node, (struct instance){.value = instance.value});
}

bool test_if(struct check *check, const struct rule *rule, struct instance instance)
{
    bool holds = check_quietly(check, rule->branches->node, instance);
    const struct rule *next = node_rule(rule->node, holds ? "then" : "else");

    return !next || check_node(check, next->branches->node, instance);
}

bool test_dependent_schemas(struct check *check, const struct rule *rule, struct instance instance)
{
    for (size_t i = 0; i < rule->branch_count; i++, check->budget--) {
        if (json_object_object_get_ex(instance.value, rule->branches[i].name, NULL) &&
            !check_node(check, rule->branches[i].node, instance))
            return false;
    }
    return true;
}

/* Tests one item or member, and marks it as seen. */
static bool evaluate(struct check *check, const struct rule *rule, size_t branch,
                     struct instance instance, struct step step, json_object *child)
{
    if (!check_child(check, rule, rule->branches[branch].node, step, child))
        return false;
    if (instance.seen)
        instance.seen[step.index] = true;
    return true;
}

static bool evaluate_item(struct check *check, const struct rule *rule, size_t branch,
                          struct instance instance, size_t index)
{
    return evaluate(check, rule, branch, instance, (struct step){.index = index},
                    json_object_array_get_idx(instance.value, index));
}

bool test_prefix(struct check *check, const struct rule *rule, struct instance instance)
{
    for (size_t i = 0; i < MIN(rule->branch_count, count_of(instance.value)); i++) {
        if (!evaluate_item(check, rule, i, instance, i))
            return false;
    }
    return true;
}

bool test_items(struct check *check, const struct rule *rule, struct instance instance)
{
    const struct rule *prefix = node_rule(rule->node, "prefixItems");

    for (size_t i = prefix ? prefix->branch_count : 0; i < count_of(instance.value); i++) {
        if (!evaluate_item(check, rule, 0, instance, i))
            return false;
    }
    return true;
}

bool test_contains(struct check *check, const struct rule *rule, struct instance instance)
{
    const struct rule *least = node_rule(rule->node, "minContains");
    const struct rule *most = node_rule(rule->node, "maxContains");
    size_t found = 0;

    check->quiet++;
    for (size_t i = 0; i < count_of(instance.value); i++)
        found += evaluate_item(check, rule, 0, instance, i);
    check->quiet--;
    if (most && found > most->number)
        return check_explain(check, "fails \"maxContains\"");
    return least ? found >= least->number || check_explain(check, "fails \"minContains\"")
                 : found > 0;
}

bool test_unevaluated_items(struct check *check, const struct rule *rule, struct instance instance)
{
    for (size_t i = 0; i < count_of(instance.value); i++) {
        if (!instance.seen[i] && !evaluate_item(check, rule, 0, instance, i))
            return false;
    }
    return true;
}

typedef bool member_test(struct check *check, const struct rule *rule, struct instance instance,
                         struct step step, json_object *member);

static bool each_member(struct check *check, const struct rule *rule, struct instance instance,
                        unsigned kinds, member_test *test)
{
    size_t index = 0;

    json_object_object_foreach (instance.value, key, member) {
        struct step step = {.key = key, .index = index};
        index++;
        if (!(kind_of(member) & kinds))
            continue;
        check->budget -= 1 + (int64_t)(strlen(key) / 16);
        if (!test(check, rule, instance, step, member))
            return false;
    }
    return true;
}

static bool named_member(struct check *check, const struct rule *rule, struct instance instance,
                         struct step step, json_object *member)
{
    int64_t branch;

    step.named = true;
    return !json_get_int(rule->strings, step.key, 0, INT64_MAX, &branch) ||
           evaluate(check, rule, (size_t)branch, instance, step, member);
}

/* Test scalar members first. A recursive tagged union then rejects each wrong alternative at its
 * tag. Descending first would double the work at every level. */
bool test_properties(struct check *check, const struct rule *rule, struct instance instance)
{
    const unsigned containers = KIND_ARRAY | KIND_OBJECT;

    return each_member(check, rule, instance, KIND_ALL & ~containers, named_member) &&
           each_member(check, rule, instance, containers, named_member);
}

static bool key_matches(struct check *check, const struct rule *rule, size_t branch,
                        const char *key)
{
    return check_matches(check, rule->branches[branch].pattern, key, strlen(key));
}

static bool patterned_member(struct check *check, const struct rule *rule, struct instance instance,
                             struct step step, json_object *member)
{
    for (size_t i = 0; i < rule->branch_count; i++) {
        if (key_matches(check, rule, i, step.key) &&
            !evaluate(check, rule, i, instance, step, member))
            return false;
    }
    return true;
}

bool test_pattern_properties(struct check *check, const struct rule *rule, struct instance instance)
{
    return each_member(check, rule, instance, KIND_ALL, patterned_member);
}

static bool additional_member(struct check *check, const struct rule *rule,
                              struct instance instance, struct step step, json_object *member)
{
    const struct rule *named = node_rule(rule->node, "properties");

    if (named && json_object_object_get_ex(named->value, step.key, NULL))
        return true;
    const struct rule *patterned = node_rule(rule->node, "patternProperties");
    for (size_t i = 0; patterned && i < patterned->branch_count; i++) {
        if (key_matches(check, patterned, i, step.key))
            return true;
    }
    return evaluate(check, rule, 0, instance, step, member);
}

bool test_additional(struct check *check, const struct rule *rule, struct instance instance)
{
    return each_member(check, rule, instance, KIND_ALL, additional_member);
}

static bool member_name(struct check *check, const struct rule *rule,
                        struct instance instance __attribute__((unused)), struct step step,
                        json_object *member __attribute__((unused)))
{
    SCOPED_JSON json_object *name = json_object_new_string(step.key);

    if (!name)
        check->budget = -1;
    return check_quietly(check, rule->branches->node, (struct instance){.value = name});
}

bool test_names(struct check *check, const struct rule *rule, struct instance instance)
{
    return each_member(check, rule, instance, KIND_ALL, member_name);
}

static bool unevaluated_member(struct check *check, const struct rule *rule,
                               struct instance instance, struct step step, json_object *member)
{
    return instance.seen[step.index] || evaluate(check, rule, 0, instance, step, member);
}

bool test_unevaluated_properties(struct check *check, const struct rule *rule,
                                 struct instance instance)
{
    return each_member(check, rule, instance, KIND_ALL, unevaluated_member);
}
