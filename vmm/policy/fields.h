/* Reads the values of a policy file into structures, by tables. Private to this folder. */
#pragma once

#include "vmm/policy/policy.h"

#define POLICY_LIST_MAX 10000

#define ASCII_WORD "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"

struct loader {
    struct policy *policy;
    struct faults *faults;
    const char *folder; /* of the file being read */
    json_object *own_files;
    json_object *routes;
    json_object *tool_names; /* as keys; a tool that was removed stays, for its base's sequences */
};

/* A value in the file. */
struct item {
    char name[160]; /* such as tools.send.limits */
    json_object *value;
    unsigned line;
};

struct item item_member(const struct item *object, const char *key);
struct item item_element(const struct item *list, size_t index);
struct origin item_origin(const struct loader *loader, const struct item *item);
/* Unless `holds`, adds the fault that the item "must be `what`". Returns `holds`. */
bool item_require(struct loader *loader, const struct item *item, bool holds, const char *what);
bool item_is_object(struct loader *loader, const struct item *item);
bool item_is_list(struct loader *loader, const struct item *item);
/* Adds a fault if the object lacks the key. */
void item_needs(struct loader *loader, const struct item *object, const char *key);

/* Zeroed memory, text and values that live as long as the policy. */
void *loader_allocate(struct loader *loader, size_t size);
const char *loader_format(struct loader *loader, const char *format, ...) PRINTF_LIKE(2, 3);
void loader_keep(struct loader *loader, json_object *value);
void allocations_free(struct allocation *allocations);

/* Records the links and folders that a host path resolves through, so that no copied-out file can
 * redirect the path. */
void loader_trace(struct loader *loader, const char *path);

/* Overwrites `target`, so that a file's value replaces that of the file which it extends. */
typedef void field_reader(struct loader *loader, const struct item *item, void *target);

struct field {
    const char *key;
    field_reader *read;
    size_t offset;
};
#define FIELD(type, key, read, member)                                                             \
    {                                                                                              \
        key, read, offsetof(struct type, member)                                                   \
    }
/* For a reader that takes the whole structure. */
#define WHOLE(key, read)                                                                           \
    {                                                                                              \
        key, read, 0                                                                               \
    }

/* `fields` ends with a NULL key. Any other key is a fault. False if it is not an object. */
bool read_fields(struct loader *loader, const struct item *item, const struct field *fields,
                 void *target);
/* Fills a struct names, with a reader of `const char *` for each entry. */
void read_list(struct loader *loader, const struct item *item, field_reader *read,
               struct names *names);

field_reader read_flag;                             /* bool */
field_reader read_count, read_size, read_duration;  /* uint64_t, above 0 */
field_reader read_text, read_word, read_variable;   /* const char *; a word is not empty */
field_reader read_path, read_own_path;              /* const char *, resolved */
field_reader read_words, read_command, read_limits; /* struct names, twice; struct limits */

/* Adds the files that a host command names to the policy's own_files. */
void loader_own_command(struct loader *loader, const struct item *item,
                        const struct names *command);

/* Readers for parts of the policy, defined in this folder's other files. */
field_reader read_tools, read_sequences, read_egress, read_tool_egress, read_secrets, read_network;
field_reader read_webhooks, read_ports, read_settings;
field_reader read_volumes;
void tool_free(struct tool *tool);
/* Checks that need the merged policy, after all its files have been read. */
void check_tools(struct loader *loader);
void check_sequences(struct loader *loader);
void check_egress(struct loader *loader, const struct egress_rule *rules, const struct tool *tool);
