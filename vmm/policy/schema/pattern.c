#include "vmm/policy/schema/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "vmm/base/memory.h"
#include "vmm/policy/schema/dialect.h"

#define MATCH_LIMIT 50000000
#define HEAP_LIMIT_KIB (256 * 1024)
#define BYTES_PER_STEP 8

struct pattern {
    pcre2_code *code;
};

struct matcher {
    pcre2_match_context *context;
    pcre2_match_data *data;
    int64_t *budget;
    size_t position;
};

struct pattern *pattern_compile(const char *text, size_t size, struct error *err)
{
    const uint32_t options = PCRE2_UTF | PCRE2_DOLLAR_ENDONLY | PCRE2_ALLOW_EMPTY_CLASS |
                             PCRE2_MATCH_UNSET_BACKREF | PCRE2_AUTO_CALLOUT;
    SCOPED_BUFFER struct buffer translated = {0};
    PCRE2_SIZE offset;
    int fault;

    if (dialect_translate(text, size, &translated, err) < 0)
        return NULL;
    struct pattern *pattern = memory_new(1, sizeof(*pattern));
    pcre2_compile_context *context = pcre2_compile_context_create(NULL);
    memory_require(context);
    pcre2_set_compile_extra_options(context, PCRE2_EXTRA_ALLOW_SURROGATE_ESCAPES);
    pattern->code = pcre2_compile((PCRE2_SPTR)translated.data, translated.size, options, &fault,
                                  &offset, context);
    pcre2_compile_context_free(context);
    if (pattern->code)
        return pattern;
    free(pattern);
    PCRE2_UCHAR why[256];
    pcre2_get_error_message(fault, why, sizeof(why));
    error_set(err, ERROR_BAD_PATTERN, "%s", (const char *)why);
    return NULL;
}

void pattern_free(struct pattern *pattern)
{
    if (pattern)
        pcre2_code_free(pattern->code);
    free(pattern);
}

/* Called before each item of the pattern. PCRE2's own match limit starts afresh at each starting
 * position and does not count the scan of a simple repeat, so alone it allows quadratic time. */
static int charge(pcre2_callout_block *block, void *context)
{
    struct matcher *matcher = context;
    size_t now = block->current_position;
    size_t moved = MAX(now, matcher->position) - MIN(now, matcher->position);

    matcher->position = now;
    *matcher->budget -= 1 + (int64_t)(moved / BYTES_PER_STEP);
    return *matcher->budget < 0 ? PCRE2_ERROR_CALLOUT : 0;
}

static struct matcher *matcher_new(void)
{
    struct matcher *matcher = memory_new(1, sizeof(*matcher));

    matcher->context = pcre2_match_context_create(NULL);
    matcher->data = pcre2_match_data_create(1, NULL);
    memory_require(matcher->context && matcher->data);
    pcre2_set_match_limit(matcher->context, MATCH_LIMIT);
    pcre2_set_depth_limit(matcher->context, MATCH_LIMIT);
    pcre2_set_heap_limit(matcher->context, HEAP_LIMIT_KIB);
    pcre2_set_callout(matcher->context, charge, matcher);
    return matcher;
}

int pattern_search(const struct pattern *pattern, const char *text, size_t size,
                   struct matcher **matcher, int64_t *budget)
{
    if (!*matcher)
        *matcher = matcher_new();
    (*matcher)->budget = budget;
    (*matcher)->position = 0;
    *budget -= (int64_t)(size / BYTES_PER_STEP);
    int status = pcre2_match(pattern->code, (PCRE2_SPTR)text, size, 0, 0, (*matcher)->data,
                             (*matcher)->context);
    return status >= 0 ? 1 : status == PCRE2_ERROR_NOMATCH ? 0 : -1;
}

void matcher_free(struct matcher *matcher)
{
    if (matcher) {
        pcre2_match_context_free(matcher->context);
        pcre2_match_data_free(matcher->data);
    }
    free(matcher);
}
