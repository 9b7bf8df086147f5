/* Keywords that test a value by themselves (Validation, section 6). */
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/policy/schema/node.h"

static int compare(struct check *check, json_object *a, json_object *b);

static void read_number(struct check *check, json_object *number, struct decimal *out)
{
    decimal_read(out, number);
    check->budget -= out->count / 16;
    if (!decimal_may_round(out, number))
        return;
    check->could_round = true;
    if (check->rounding) {
        decimal_read_rounded(out, number);
        check->budget -= 8;
    }
}

static int compare_numbers(struct check *check, json_object *a, json_object *b)
{
    struct decimal first;
    struct decimal second;

    if (json_object_is_type(a, json_type_int) && json_object_is_type(b, json_type_int))
        return (json_object_get_int64(a) > json_object_get_int64(b)) -
               (json_object_get_int64(a) < json_object_get_int64(b));
    read_number(check, a, &first);
    read_number(check, b, &second);
    return decimal_compare(&first, &second);
}

static int compare_strings(struct check *check, json_object *a, json_object *b)
{
    int size = json_object_get_string_len(a);

    if (size != json_object_get_string_len(b))
        return size - json_object_get_string_len(b);
    check->budget -= size / 64;
    return memcmp(json_object_get_string(a), json_object_get_string(b), (size_t)size);
}

/* Finds the members of `a` that `b` lacks or, if `order` is given, has with another value. Lowers
 * *least to the least of their keys. */
static void find_difference(struct check *check, json_object *a, json_object *b, const char **least,
                            int *order)
{
    json_object_object_foreach (a, key, member) {
        json_object *other;
        check->budget -= 1 + (int64_t)(strlen(key) / 16);
        if (*least && strcmp(key, *least) >= 0)
            continue;
        bool shared = json_object_object_get_ex(b, key, &other);
        int found = !shared ? -1 : order ? compare(check, member, other) : 0;
        if (found == 0)
            continue;
        *least = key;
        if (order)
            *order = found;
    }
}

/* Objects are ordered by the least key at which they differ. */
static int compare_objects(struct check *check, json_object *a, json_object *b)
{
    const char *least = NULL;
    int order = 0;

    find_difference(check, a, b, &least, &order);
    const char *from_a = least;
    if (least)
        find_difference(check, b, a, &least, NULL);
    return least == from_a ? order : 1;
}

/* A total order in which 0 means equal as Core, 4.2.2 defines it. */
static int compare(struct check *check, json_object *a, json_object *b)
{
    enum kind kind = kind_of(a);
    int order = (int)kind - (int)kind_of(b);

    if (--check->budget < 0 || order != 0 || kind == KIND_NULL)
        return order;
    if (kind == KIND_BOOLEAN)
        return json_object_get_boolean(a) - json_object_get_boolean(b);
    if (kind == KIND_NUMBER)
        return compare_numbers(check, a, b);
    if (kind == KIND_STRING)
        return compare_strings(check, a, b);
    if (count_of(a) != count_of(b))
        return count_of(a) < count_of(b) ? -1 : 1;
    if (kind == KIND_OBJECT)
        return compare_objects(check, a, b);
    for (size_t i = 0; order == 0 && i < count_of(a); i++)
        order = compare(check, json_object_array_get_idx(a, i), json_object_array_get_idx(b, i));
    return order;
}

bool test_type(struct check *check, const struct rule *rule, struct instance instance)
{
    enum kind kind = kind_of(instance.value);
    struct decimal number;

    if (rule->number & kind)
        return true;
    if (kind != KIND_NUMBER || !(rule->number & KIND_INTEGER))
        return false;
    read_number(check, instance.value, &number);
    return number.exponent >= 0;
}

bool test_const(struct check *check, const struct rule *rule, struct instance instance)
{
    return compare(check, rule->value, instance.value) == 0;
}

bool test_enum(struct check *check, const struct rule *rule, struct instance instance)
{
    const char *text = json_text(instance.value);

    check->budget -= json_object_get_string_len(instance.value) / 16;
    if (text)
        return json_object_object_get_ex(rule->strings, text, NULL);
    for (size_t i = 0; i < count_of(rule->value); i++) {
        if (compare(check, json_object_array_get_idx(rule->value, i), instance.value) == 0)
            return true;
    }
    return false;
}

bool test_bound(struct check *check, const struct rule *rule, struct instance instance)
{
    int order = compare_numbers(check, instance.value, rule->value);

    return rule->keyword->order & (order < 0 ? BELOW : order > 0 ? ABOVE : EQUAL);
}

bool test_multiple(struct check *check, const struct rule *rule, struct instance instance)
{
    struct decimal value;
    struct decimal divisor;

    read_number(check, instance.value, &value);
    read_number(check, rule->value, &divisor);
    return decimal_is_multiple(&value, &divisor);
}

static size_t count_code_points(struct check *check, json_object *string)
{
    const char *text = json_object_get_string(string);
    int size = json_object_get_string_len(string);
    size_t count = 0;

    for (int i = 0; i < size; i++)
        count += (text[i] & 0xc0) != 0x80;
    check->budget -= size / 16;
    return count;
}

bool test_size(struct check *check, const struct rule *rule, struct instance instance)
{
    size_t size = kind_of(instance.value) == KIND_STRING ? count_code_points(check, instance.value)
                                                         : count_of(instance.value);

    return rule->keyword->order & (size < rule->number   ? BELOW
                                   : size > rule->number ? ABOVE
                                                         : EQUAL);
}

bool test_pattern(struct check *check, const struct rule *rule, struct instance instance)
{
    return check_matches(check, rule->pattern, json_object_get_string(instance.value),
                         (size_t)json_object_get_string_len(instance.value));
}

bool test_format(struct check *check, const struct rule *rule, struct instance instance)
{
    if (!rule->format)
        return true;
    const char *text = json_text(instance.value);

    check->budget -= json_object_get_string_len(instance.value) / 4;
    return text && rule->format(text);
}

static int compare_items(const void *a, const void *b, void *check)
{
    return compare(check, *(json_object *const *)a, *(json_object *const *)b);
}

bool test_unique(struct check *check, const struct rule *rule, struct instance instance)
{
    size_t count = count_of(instance.value);

    if (!json_object_get_boolean(rule->value) || count < 2)
        return true;
    SCOPED_FREE void **items = memory_new(count, sizeof(*items));
    for (size_t i = 0; i < count; i++)
        items[i] = json_object_array_get_idx(instance.value, i);
    qsort_r(items, count, sizeof(*items), compare_items, check);
    for (size_t i = 1; i < count; i++) {
        if (compare(check, items[i - 1], items[i]) == 0)
            return false;
    }
    return true;
}

static bool has_all(struct check *check, const struct rule *rule, json_object *names,
                    json_object *object)
{
    for (size_t i = 0; i < count_of(names); i++, check->budget--) {
        const char *name = json_text(json_object_array_get_idx(names, i));
        if (!json_object_object_get_ex(object, name, NULL))
            return check_explain(check, "fails \"%s\": it lacks \"%s\"", rule->keyword->name, name);
    }
    return true;
}

bool test_required(struct check *check, const struct rule *rule, struct instance instance)
{
    return has_all(check, rule, rule->value, instance.value);
}

bool test_dependent_required(struct check *check, const struct rule *rule, struct instance instance)
{
    json_object_object_foreach (rule->value, trigger, names) {
        check->budget--;
        if (json_object_object_get_ex(instance.value, trigger, NULL) &&
            !has_all(check, rule, names, instance.value))
            return false;
    }
    return true;
}
