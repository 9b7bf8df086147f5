/* ECMA-262 regular expressions, with the u flag, run by PCRE2. */
#pragma once

#include "vmm/base/error.h"

struct pattern;
/* PCRE2's working memory, for one thread. */
struct matcher;

/* Syntax that only other dialects have is refused. */
MUST_CHECK struct pattern *pattern_compile(const char *text, size_t size, struct error *err);
void pattern_free(struct pattern *pattern);

/* Searches valid UTF-8. Creates *matcher on first use, and subtracts the work done from *budget.
 * Returns 1 for a match, 0 for none, or -1 if the budget or memory ran out. */
int pattern_search(const struct pattern *pattern, const char *text, size_t size,
                   struct matcher **matcher, int64_t *budget);
void matcher_free(struct matcher *matcher);
