#include "vmm/image/build/dockerignore.h"

#include <ctype.h>
#include <fnmatch.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/base/unicode.h"

#define ANY_FOLDERS "**"
#define BIT(index) (UINT64_C(1) << (index))

/* In a rule's progress, bit N says that its first N parts match the path. The bit for all its parts
 * stays set below a match, since a rule for a folder covers what is in it. */
struct dockerignore_rule {
    bool is_exception;
    size_t count;
    char *parts[DOCKERIGNORE_DEPTH_MAX + 2];
};

void dockerignore_free(struct dockerignore *ignore)
{
    for (size_t i = 0; i < ignore->count; i++) {
        for (size_t j = 0; j < ignore->rules[i].count; j++)
            free(ignore->rules[i].parts[j]);
    }
    free(ignore->rules);
    *ignore = (struct dockerignore){0};
}

static char *trim(char *text)
{
    for (size_t length = strlen(text); length > 0 && isspace((unsigned char)text[length - 1]);)
        text[--length] = '\0';
    while (isspace((unsigned char)*text))
        text++;
    return text;
}

/* "**.go" is any number of folders and then "*.go". A final "**" needs one name at least. */
static int split_rule(struct dockerignore_rule *rule, char *path, struct error *err)
{
    for (const char *part; (part = strsep(&path, "/"));) {
        const bool has_any = !strncmp(part, ANY_FOLDERS, strlen(ANY_FOLDERS));

        if (rule->count >= DOCKERIGNORE_DEPTH_MAX)
            return fail(err, ERROR_TOO_LARGE, "a rule has more than %d parts",
                        DOCKERIGNORE_DEPTH_MAX);
        if (has_any)
            rule->parts[rule->count++] = text_copy(ANY_FOLDERS);
        const char *rest = has_any ? part + strspn(part, "*") - 1 : part;
        if (!has_any || rest[1] || !path)
            rule->parts[rule->count++] = text_copy(rest);
    }
    return 0;
}

static int add_rule(struct dockerignore *ignore, char *line, struct error *err)
{
    const bool is_exception = *line == '!';
    const char *pattern = trim(line + is_exception);
    char path[PATH_MAX];

    if (!pathname_fold("/", pattern, path))
        return fail(err, ERROR_TOO_LARGE, "a rule is over %d bytes long", PATH_MAX - 2);
    if (!path[1] || !strncmp(pattern, "../", strlen("../")))
        return 0;
    if (ignore->count == DOCKERIGNORE_RULES_MAX)
        return fail(err, ERROR_TOO_LARGE, "there are more than %d rules", DOCKERIGNORE_RULES_MAX);
    if ((ignore->count & (ignore->count + 1)) == 0)
        ignore->rules = memory_resize(ignore->rules, 2 * ignore->count + 1, sizeof(*ignore->rules));
    ignore->rules[ignore->count] = (struct dockerignore_rule){.is_exception = is_exception};
    return split_rule(&ignore->rules[ignore->count++], path + 1, err);
}

int dockerignore_parse(struct dockerignore *ignore, const char *text, size_t size,
                       struct error *err)
{
    SCOPED_BUFFER struct buffer copy = {0};
    unsigned number = 0;

    buffer_append(&copy, "", 0);
    if (unicode_append_file(&copy, text, size, err) < 0)
        return -1;
    /* The rules after a NUL would be lost, and what they name would be copied. */
    if (strlen(copy.data) < copy.size)
        return fail(err, ERROR_BAD_USAGE, "it has a NUL byte, so it is not text");
    for (char *rest = copy.data, *line; (line = strsep(&rest, "\n"));) {
        number++;
        if (*line != '#' && add_rule(ignore, trim(line), err) < 0)
            return fail_within(err, "line %u", number);
    }
    return 0;
}

static uint64_t advance(const struct dockerignore_rule *rule, uint64_t before, const char *name)
{
    uint64_t after = name ? before & BIT(rule->count) : BIT(0);

    for (size_t i = 0; i < rule->count && (before | after) >> i; i++) {
        if (!strcmp(rule->parts[i], ANY_FOLDERS))
            after |= (before | after) & BIT(i) ? BIT(i) | BIT(i + 1) : 0;
        else if (name && before & BIT(i) && fnmatch(rule->parts[i], name, 0) == 0)
            after |= BIT(i + 1);
    }
    return after;
}

struct ignore_state *dockerignore_enter(const struct dockerignore *ignore,
                                        const struct ignore_state *parent, const char *name)
{
    struct ignore_state *state = memory_new(1, sizeof(*state) + ignore->count * sizeof(uint64_t));

    for (size_t i = 0; i < ignore->count; i++) {
        const struct dockerignore_rule *rule = &ignore->rules[i];

        state->progress[i] =
            parent ? advance(rule, parent->progress[i], name) : advance(rule, 0, NULL);
        if (state->progress[i] & BIT(rule->count))
            state->may_keep_below = !(state->is_ignored = !rule->is_exception);
        else if (state->progress[i] && rule->is_exception)
            state->may_keep_below = true;
    }
    return state;
}
