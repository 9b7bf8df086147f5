/* A compiled schema, and the state of a check against it. Private to this folder. */
#pragma once

#include "vmm/policy/schema/decimal.h"
#include "vmm/policy/schema/formats.h"
#include "vmm/policy/schema/pattern.h"
#include "vmm/policy/schema/schema.h"

/* What a keyword's value must be. */
enum syntax {
    SYNTAX_ANY,
    SYNTAX_TEXT,
    SYNTAX_FLAG,
    SYNTAX_ARRAY,
    SYNTAX_OBJECT,
    SYNTAX_NUMBER,
    SYNTAX_DIVISOR,
    SYNTAX_COUNT,
    SYNTAX_TYPES,
    SYNTAX_ENUM,
    SYNTAX_NAMES,
    SYNTAX_NAMES_BY_NAME,
    SYNTAX_PATTERN,
    SYNTAX_FORMAT,
    SYNTAX_DIALECT,
    SYNTAX_ID,
    SYNTAX_ANCHOR,
    SYNTAX_REFERENCE,
    SYNTAX_SCHEMA,
    SYNTAX_SCHEMAS,
    SYNTAX_SCHEMAS_BY_NAME,
    SYNTAX_SCHEMAS_BY_PATTERN,
};

enum kind {
    KIND_NULL = 1 << 0,
    KIND_BOOLEAN = 1 << 1,
    KIND_NUMBER = 1 << 2,
    KIND_STRING = 1 << 3,
    KIND_ARRAY = 1 << 4,
    KIND_OBJECT = 1 << 5,
    KIND_ALL = (1 << 6) - 1,
    KIND_INTEGER = 1 << 6, /* only in "type" */
};

/* The results of comparing a value with a bound, as bits. */
enum {
    BELOW = 1,
    EQUAL = 2,
    ABOVE = 4,
};

struct check;
struct rule;

/* The value being checked. `seen` is NULL unless an unevaluated* keyword needs it. It then has a
 * flag for each item or member, in order, which is set once that has been evaluated. */
struct instance {
    json_object *value;
    bool *seen;
};

typedef bool keyword_test(struct check *check, const struct rule *rule, struct instance instance);

struct keyword {
    const char *name;
    enum syntax syntax;
    unsigned kinds;     /* the values that it constrains */
    keyword_test *test; /* NULL for annotations, and for keywords that another one reads */
    unsigned order;     /* for a bound */
    bool in_place;      /* its subschemas apply to the value itself */
};

/* In the order of testing: cheap ones first, unevaluated* last. Ends with a NULL name. */
extern const struct keyword schema_keywords[];

struct branch {
    struct node *node;
    const char *name;
    struct pattern *pattern;
};

/* One use of a keyword. */
struct rule {
    const struct keyword *keyword;
    const struct node *node;
    json_object *value;
    unsigned line;
    uint64_t number;      /* a count, or a set of kinds */
    json_object *strings; /* the strings of an enum as keys; or each branch's index, by name */
    struct pattern *pattern;
    format_test *format; /* NULL for a format that is not checked */
    struct branch *branches;
    size_t branch_count;
};

struct node {
    bool refuses_all; /* the schema `false` */
    bool needs_seen;
    enum {
        UNVISITED,
        VISITING,
        VISITED
    } visit;
    struct rule *rules;
    size_t rule_count;
    struct node *next; /* in the list of all nodes */
};

struct schema {
    json_object *source;
    json_object *anchors; /* parts of the source, by name */
    struct node *root;
    struct node *nodes;
};

const struct rule *node_rule(const struct node *node, const char *keyword);

/* A step from a container to one of its values. */
struct step {
    const char *key; /* NULL in an array */
    size_t index;
    bool named; /* the schema spells this key out */
};

struct check {
    int64_t budget; /* negative once spent, after which verdicts mean nothing */
    unsigned nesting;
    unsigned quiet; /* how many enclosing keywords can absorb a failure */
    bool rounding;
    bool could_round;
    bool explained;
    enum schema_quoting quoting;
    struct step path[JSON_DEPTH_MAX];
    size_t depth;
    struct matcher *matcher;
    struct error *err;
};

enum kind kind_of(json_object *value);
/* The items of an array, or the members of an object. */
size_t count_of(json_object *container);

bool check_node(struct check *check, const struct node *node, struct instance instance);
/* The same without reporting a failure, for keywords such as anyOf that can still pass. */
bool check_quietly(struct check *check, const struct node *node, struct instance instance);
/* Checks an item or member of the current value, for `rule`. */
bool check_child(struct check *check, const struct rule *rule, const struct node *node,
                 struct step step, json_object *child);
bool check_matches(struct check *check, const struct pattern *pattern, const char *text,
                   size_t size);
/* Sets the error for the current value, unless one is set already or the check is quiet. Returns
 * false. */
bool check_explain(struct check *check, const char *format, ...) PRINTF_LIKE(2, 3);

keyword_test test_type, test_const, test_enum, test_bound, test_multiple, test_size, test_pattern,
    test_format, test_unique, test_required, test_dependent_required;
keyword_test test_all, test_any, test_one, test_not, test_if, test_dependent_schemas, test_prefix,
    test_items, test_contains, test_unevaluated_items, test_properties, test_pattern_properties,
    test_additional, test_names, test_unevaluated_properties;
