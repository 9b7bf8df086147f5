/* Checks a value against a schema, within a budget of steps, and describes the first failure. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/policy/schema/node.h"

/* A step is about one keyword tested, one comparison, or one item of a pattern tried. */
#define STEPS_FREE 10000000
#define STEPS_PER_VALUE 128
#define STEPS_PER_BYTE 16
#define NESTING_MAX 1000

static int64_t budget_for(json_object *value)
{
    int64_t steps = STEPS_PER_VALUE + STEPS_PER_BYTE * (int64_t)json_object_get_string_len(value);

    for (size_t i = 0; kind_of(value) == KIND_ARRAY && i < count_of(value); i++)
        steps += budget_for(json_object_array_get_idx(value, i));
    if (kind_of(value) == KIND_OBJECT) {
        json_object_object_foreach (value, key, member)
            steps += STEPS_PER_BYTE * (int64_t)strlen(key) + budget_for(member);
    }
    return steps;
}

static void describe_path(const struct check *check, char *text, size_t size)
{
    snprintf(text, size, "%s", check->depth == 0 ? "the top value" : "");
    for (size_t i = 0; i < check->depth; i++) {
        const struct step *step = &check->path[i];
        bool shown = step->named || check->quoting == SCHEMA_QUOTE_KEYS;
        size_t used = strlen(text);

        if (step->key)
            snprintf(text + used, size - used, "/%.80s", shown ? step->key : "*");
        else
            snprintf(text + used, size - used, "/%zu", step->index);
    }
}

bool check_explain(struct check *check, const char *format, ...)
{
    char path[ERROR_MESSAGE_MAX / 4];
    char what[ERROR_MESSAGE_MAX / 4];
    va_list args;

    if (check->quiet > 0 || check->explained)
        return false;
    check->explained = true;
    describe_path(check, path, sizeof(path));
    va_start(args, format);
    vsnprintf(what, sizeof(what), format, args);
    va_end(args);
    error_set(check->err, ERROR_SCHEMA_MISMATCH, "%s %s", path, what);
    return false;
}

static bool explain_rule(struct check *check, const struct rule *rule)
{
    SCOPED_JSON json_object *copy = NULL; /* formatting writes to the value, which is shared */

    if (check->quiet > 0 || check->explained)
        return false;
    if (rule->branch_count > 0 || !(copy = json_copy(rule->value)))
        return check_explain(check, "fails \"%s\"", rule->keyword->name);
    return check_explain(check, "fails \"%s\": %s", rule->keyword->name,
                         json_format(copy, false, NULL));
}

static bool check_rules(struct check *check, const struct node *node, struct instance instance)
{
    enum kind kind = kind_of(instance.value);

    for (size_t i = 0; i < node->rule_count; i++) {
        const struct rule *rule = &node->rules[i];
        if (!(rule->keyword->kinds & kind))
            continue;
        if (--check->budget < 0 || !rule->keyword->test(check, rule, instance))
            return explain_rule(check, rule);
    }
    return true;
}

/* The items and members that a subschema evaluated count for its parent only if it passed (Core,
 * 7.7.1.2). */
static bool check_tracking(struct check *check, const struct node *node, struct instance instance)
{
    size_t count = count_of(instance.value);
    SCOPED_FREE bool *seen = memory_new(count, sizeof(*seen));

    check->budget -= (int64_t)(count / 16);
    if (!check_rules(check, node, (struct instance){instance.value, seen}))
        return false;
    for (size_t i = 0; instance.seen && i < count; i++)
        instance.seen[i] |= seen[i];
    return true;
}

bool check_node(struct check *check, const struct node *node, struct instance instance)
{
    bool tracking = (instance.seen || node->needs_seen) &&
                    (kind_of(instance.value) & (KIND_ARRAY | KIND_OBJECT));

    if (check->nesting >= NESTING_MAX)
        check->budget = -1;
    if (--check->budget < 0 || node->refuses_all)
        return false;
    check->nesting++;
    bool passed = (tracking ? check_tracking : check_rules)(check, node, instance);
    check->nesting--;
    return passed;
}

bool check_quietly(struct check *check, const struct node *node, struct instance instance)
{
    check->quiet++;
    bool passed = check_node(check, node, instance);
    check->quiet--;
    return passed;
}

bool check_child(struct check *check, const struct rule *rule, const struct node *node,
                 struct step step, json_object *child)
{
    if (check->depth == ARRAY_LEN(check->path)) {
        check->budget = -1;
        return false;
    }
    check->path[check->depth++] = step;
    bool passed = check_node(check, node, (struct instance){.value = child}) ||
                  check_explain(check, "is not allowed by \"%s\"", rule->keyword->name);
    check->depth--;
    return passed;
}

bool check_matches(struct check *check, const struct pattern *pattern, const char *text,
                   size_t size)
{
    int found = check->budget < 0
                    ? -1
                    : pattern_search(pattern, text, size, &check->matcher, &check->budget);

    if (found < 0)
        check->budget = -1;
    return found > 0;
}

int schema_check(const struct schema *schema, json_object *value, enum schema_quoting quoting,
                 struct error *err)
{
    const int64_t budget = STEPS_FREE + budget_for(value);
    const struct instance instance = {.value = value};
    struct check check = {.budget = budget, .quoting = quoting, .err = err};
    bool passed = check_node(&check, schema->root, instance);

    if (passed && check.could_round && check.budget >= 0) {
        check.rounding = true;
        check.budget = budget;
        passed = check_node(&check, schema->root, instance);
    }
    matcher_free(check.matcher);
    if (check.budget < 0)
        return fail(err, ERROR_TOO_COMPLEX,
                    "checking it takes too much work: simplify the schema's patterns and "
                    "alternatives, or bound the value with \"maxLength\" and \"maxItems\"");
    if (passed)
        return 0;
    check_explain(&check, "is not allowed");
    return check.rounding ? fail_within(err, "with its numbers rounded to doubles") : -1;
}
