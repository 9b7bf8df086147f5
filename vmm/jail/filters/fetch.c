/* The registry client's filter, loaded before it reads a registry's first byte. It can open files
 * only to read them, even on a host without Landlock. */
#include "vmm/jail/filters/networked_rules.h"

#define WRITING (O_ACCMODE | O_CREAT | O_TRUNC)

static const struct rule rules[] = {
    NETWORKED_RULES,
    ALLOW_IF(open, ARG_LACKS(1, WRITING)),
    ALLOW_IF(openat, ARG_LACKS(2, WRITING)),
};

const struct rule_set rule_set = {SCMP_ACT_ERRNO(ENOSYS), rules, ARRAY_LEN(rules)};
