#include "vmm/protocol/ignore.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <wctype.h>

#include "vmm/base/buffer.h"
#include "vmm/base/memory.h"

/* A step compares one byte. A thousand ordinary rules take a few thousand steps for each path. */
#define STEPS_SPARE 200000000
#define STEPS_PER_PATH 10000

struct pattern {
    const char *glob;
    char last; /* the byte in which every match ends, or NUL if there are several */
    bool negated;
    bool only_folders;
    bool anchored; /* it is matched against the path, and not only the name */
};

struct ignore_level {
    struct ignore_level *outer;
    enum level_kind {
        LEVEL_PATTERNS,
        LEVEL_IGNORED_FOLDER,
        LEVEL_REPOSITORY
    } kind;
    char *folder;
    char *lead;
    struct buffer text;
    struct buffer patterns; /* of struct pattern, which point into `text` */
};

static void pop(struct ignore_rules *rules)
{
    SCOPED_FREE struct ignore_level *level = rules->innermost;

    rules->innermost = level->outer;
    rules->text_size -= level->text.size;
    free(level->folder);
    free(level->lead);
    buffer_free(&level->text);
    buffer_free(&level->patterns);
}

void ignore_rules_free(struct ignore_rules *rules)
{
    while (rules->innermost)
        pop(rules);
}

static struct ignore_level *push(struct ignore_rules *rules, enum level_kind kind,
                                 const char *folder)
{
    struct ignore_level *level = memory_new(1, sizeof(*level));

    *level = (struct ignore_level){rules->innermost, kind, .folder = text_copy(folder)};
    return rules->innermost = level;
}

void ignore_restart(struct ignore_rules *rules, const char *folder)
{
    push(rules, LEVEL_REPOSITORY, folder);
}

/* The length of a line without its final spaces. A backslash keeps the space after it. */
static size_t trimmed_length(const char *line)
{
    size_t length = 0;

    for (size_t i = 0; line[i]; i++) {
        if (line[i] == '\\' && line[i + 1])
            length = ++i + 1;
        else if (line[i] != ' ')
            length = i + 1;
    }
    return length;
}

static void add_line(struct buffer *patterns, char *line)
{
    struct pattern pattern = {.negated = *line == '!'};

    if (*line == '#')
        return;
    line += pattern.negated;
    size_t length = trimmed_length(line);
    pattern.only_folders = length > 0 && line[length - 1] == '/';
    length -= pattern.only_folders;
    if (length == 0)
        return;
    line[length] = '\0';
    pattern.anchored = strchr(line, '/') != NULL;
    pattern.glob = line + (*line == '/');
    if (!strchr("*?]/", line[length - 1]))
        pattern.last = line[length - 1];
    buffer_append(patterns, &pattern, sizeof(pattern));
}

void ignore_add(struct ignore_rules *rules, const char *folder, const char *lead, const char *text,
                size_t size)
{
    static const char byte_order_mark[] = "\xef\xbb\xbf";

    rules->overwhelmed |= size > IGNORE_TEXT_MAX - rules->text_size;
    if (rules->overwhelmed || size == 0)
        return;
    struct ignore_level *level = push(rules, LEVEL_PATTERNS, folder);
    level->lead = text_copy(lead);
    buffer_append(&level->text, text, size);
    rules->text_size += size;

    char *line = level->text.data;
    char *const end = line + size;
    if (!strncmp(line, byte_order_mark, strlen(byte_order_mark)))
        line += strlen(byte_order_mark);
    for (char *stop; line < end; line = stop + 1) {
        stop = memchr(line, '\n', (size_t)(end - line));
        stop = stop ? stop : end;
        stop[stop > line && stop[-1] == '\r' ? -1 : 0] = '\0';
        add_line(&level->patterns, line);
    }
}

/* Matches a byte against the "[:name:]" at `at`, and returns what follows it. Returns `at` if that
 * is not a class, and NULL if the name is unknown. */
static const char *match_class(const char *at, unsigned char byte, bool *found)
{
    char name[sizeof("xdigit")] = "";

    if (at[0] != '[' || at[1] != ':')
        return at;
    const char *close = strchr(at + 2, ']');
    if (!close || close == at + 2 || close[-1] != ':')
        return at;
    const size_t length = (size_t)(close - at) - strlen("[::");
    if (length < sizeof(name))
        snprintf(name, sizeof(name), "%.*s", (int)length, at + 2);
    const wctype_t class = wctype(name);
    *found |= isascii(byte) && iswctype(byte, class);
    return class ? close + 1 : NULL;
}

/* `at` follows a "[". Returns what follows the "]" if the set has `byte`, and otherwise NULL. */
static const char *match_set(const char *at, unsigned char byte, uint64_t *steps,
                             uint64_t steps_max)
{
    const bool negated = *at == '!' || *at == '^';
    bool found = false;
    int previous = -1; /* the member from which a range could start */

    at += negated;
    do {
        *steps += at[0] == '[' ? strcspn(at, "]") : 1;
        const char *after_class = match_class(at, byte, &found);
        if (!after_class || *steps >= steps_max)
            return NULL;
        if (after_class != at) {
            at = after_class;
            previous = -1;
            continue;
        }
        const bool is_range = *at == '-' && previous >= 0 && at[1] && at[1] != ']';
        at += is_range;
        at += *at == '\\';
        const unsigned char member = (unsigned char)*at++;
        if (!member)
            return NULL;
        found |= is_range ? byte >= previous && byte <= member : byte == member;
        previous = is_range ? -1 : member;
    } while (*at != ']');
    return found != negated ? at + 1 : NULL;
}

/* Matches one byte against the start of `glob`. Returns the rest of the glob, or NULL. */
static const char *match_byte(const char *glob, char byte, uint64_t *steps, uint64_t steps_max)
{
    if (*glob == '?' || *glob == '[') {
        if (byte == '/')
            return NULL;
        return *glob == '?' ? glob + 1 : match_set(glob + 1, (unsigned char)byte, steps, steps_max);
    }
    glob += *glob == '\\';
    return *glob == byte ? glob + 1 : NULL;
}

/* After a mismatch, the last "*" takes one more byte, or else the last "**" one more folder. No
 * earlier one needs another try, so there is no recursion. */
static bool glob_matches(const char *glob, const char *text, uint64_t *steps, uint64_t steps_max)
{
    struct retry {
        const char *glob;
        const char *text;
    } star = {0}, folders = {0};

    for (const char *const start = glob, *rest; (*glob || *text) && ++*steps < steps_max;) {
        if (*glob == '*') {
            const size_t stars = strspn(glob, "*");
            const bool spans = stars > 1 && (glob == start || glob[-1] == '/');

            *steps += stars;
            glob += stars;
            if (spans && !*glob)
                return true;
            star = (struct retry){glob, text};
            if (spans && *glob == '/') {
                folders = (struct retry){++glob, text};
                star.glob = NULL;
            }
        } else if (*text && (rest = match_byte(glob, *text, steps, steps_max))) {
            glob = rest;
            text++;
        } else if (star.glob && *star.text && *star.text != '/') {
            glob = star.glob;
            text = ++star.text;
        } else if (folders.glob && (rest = strchr(folders.text, '/'))) {
            glob = folders.glob;
            text = folders.text = rest + 1;
            star.glob = NULL;
        } else {
            return false;
        }
    }
    return *steps < steps_max;
}

/* The last of a level's patterns that matches, or NULL. */
static const struct pattern *find_match(struct ignore_rules *rules,
                                        const struct ignore_level *level, const char *path,
                                        bool is_folder)
{
    const struct pattern *patterns = (const struct pattern *)level->patterns.data;
    const uint64_t steps_max = STEPS_SPARE + STEPS_PER_PATH * rules->checked;
    const char *below = tree_path_below(path, level->folder);
    SCOPED_FREE char *joined = *level->lead ? text_format("%s%s", level->lead, below) : NULL;
    const char *slash = strrchr(path, '/');
    const char last = path[strlen(path) - 1];

    rules->steps += 1 + strlen(level->lead);
    for (size_t i = level->patterns.size / sizeof(*patterns); i-- > 0;) {
        const struct pattern *pattern = &patterns[i];
        const char *text = !pattern->anchored ? (slash ? slash + 1 : path)
                           : joined           ? joined
                                              : below;

        rules->steps++;
        if ((is_folder || !pattern->only_folders) && (!pattern->last || pattern->last == last) &&
            glob_matches(pattern->glob, text, &rules->steps, steps_max))
            return pattern;
    }
    rules->overwhelmed |= rules->steps >= steps_max;
    return NULL;
}

bool ignore_check(struct ignore_rules *rules, const char *path, bool is_folder)
{
    const struct pattern *match = NULL;

    while (rules->innermost && !tree_path_below(path, rules->innermost->folder))
        pop(rules);
    rules->checked++;
    for (const struct ignore_level *level = rules->innermost;
         *path && level && level->kind != LEVEL_REPOSITORY && !match && !rules->overwhelmed;
         level = level->outer) {
        if (level->kind == LEVEL_IGNORED_FOLDER)
            return true;
        match = find_match(rules, level, path, is_folder);
    }
    if (!match || match->negated)
        return false;
    if (is_folder)
        push(rules, LEVEL_IGNORED_FOLDER, path);
    return true;
}
