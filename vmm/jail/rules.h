/* What a file under filters/ defines. rules.c turns it into BPF at build time, by libseccomp. */
#pragma once

#include <seccomp.h>

#include "vmm/base/macros.h"
#include "vmm/jail/seccomp.h"

struct rule {
    const char *syscall; /* one that the architecture lacks is left out */
    uint32_t action;
    struct scmp_arg_cmp conditions[2]; /* all must hold; unused ones are zero */
};

/* clang-format off */
#define ALLOW(name) {#name, SCMP_ACT_ALLOW, {{0}}}
#define ALLOW_IF(name, ...) {#name, SCMP_ACT_ALLOW, {__VA_ARGS__}}
#define REFUSE(name, error) {#name, SCMP_ACT_ERRNO(error), {{0}}}
#define REFUSE_IF(name, error, ...) {#name, SCMP_ACT_ERRNO(error), {__VA_ARGS__}}

#define ARG_BITS(index, mask, value) {index, SCMP_CMP_MASKED_EQ, mask, value}
/* For an int argument, whose upper half the kernel ignores. */
#define ARG_IS(index, value) ARG_BITS(index, 0xffffffff, (uint32_t)(value))
#define ARG_IS_EXACTLY(index, value) {index, SCMP_CMP_EQ, value, 0}
#define ARG_IS_NOT(index, value) {index, SCMP_CMP_NE, value, 0}
#define ARG_BELOW(index, value) {index, SCMP_CMP_LT, value, 0}
#define ARG_LACKS(index, bits) ARG_BITS(index, bits, 0)
/* clang-format on */

struct rule_set {
    uint32_t otherwise; /* the action when no rule matches */
    const struct rule *rules;
    size_t count;
};

extern const struct rule_set rule_set;
