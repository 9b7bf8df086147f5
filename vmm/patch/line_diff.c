#include "vmm/patch/line_diff.h"

#include <stdbool.h>
#include <string.h>

#include "vmm/base/memory.h"

#define CONTEXT 3
#define STEPS_PER_LINE 200
/* A search for the middle of a range gives up after this many edits from each end. */
#define EDITS_MAX 1024

enum {
    OLD,
    NEW
};

struct line {
    const char *text;
    uint32_t size;       /* with its newline, if it has one */
    uint32_t class : 31; /* equal lines have the same */
    uint32_t changed : 1;
};

struct side {
    struct line *lines;
    int count;
    /* The lines that the search considers: those that the other side has too. */
    struct line **shared;
    int shared_count;
};

struct search {
    struct side sides[2];
    int64_t *budget;
    /* How far along each diagonal the paths from the start, and from the end, have come. */
    int reach[2][2 * EDITS_MAX + 3];
};

/* Of `shared`, on each side. */
struct range {
    int start[2];
    int end[2];
};

static const char *line_end(const char *at, const char *end)
{
    const char *newline = memchr(at, '\n', (size_t)(end - at));

    return newline ? newline + 1 : end;
}

size_t line_count(const struct buffer *text)
{
    size_t count = 0;

    for (size_t at = 0; at < text->size; count++)
        at = (size_t)(line_end(text->data + at, text->data + text->size) - text->data);
    return count;
}

static void split(struct side *side, const struct buffer *text)
{
    const char *at = text->data;

    side->count = (int)line_count(text);
    side->lines = memory_new((size_t)side->count, sizeof(*side->lines));
    side->shared = memory_new((size_t)side->count, sizeof(struct line *));
    for (int i = 0; i < side->count; i++) {
        const char *next = line_end(at, text->data + text->size);
        side->lines[i] = (struct line){at, .size = (uint32_t)(next - at)};
        at = next;
    }
}

static int compare_lines(const struct line *left, const struct line *right)
{
    if (left->size != right->size)
        return left->size < right->size ? -1 : 1;
    return memcmp(left->text, right->text, left->size);
}

static int by_text(const void *left, const void *right)
{
    return compare_lines(*(struct line *const *)left, *(struct line *const *)right);
}

/* Numbers the classes of the sorted lines in `shared`, and marks those that one side lacks. It
 * sorts, because a guest could choose lines that collide in a hash table. */
static void classify(struct side sides[2])
{
    int at[2] = {0, 0};

    for (uint32_t class = 0; at[OLD] < sides[OLD].shared_count || at[NEW] < sides[NEW].shared_count;
         class ++) {
        const int order = at[OLD] == sides[OLD].shared_count ? 1
                          : at[NEW] == sides[NEW].shared_count
                              ? -1
                              : by_text(&sides[OLD].shared[at[OLD]], &sides[NEW].shared[at[NEW]]);
        const struct line *least = sides[order > 0].shared[at[order > 0]];

        for (int s = OLD; s <= NEW; s++) {
            for (; at[s] < sides[s].shared_count && !compare_lines(sides[s].shared[at[s]], least);
                 at[s]++) {
                sides[s].shared[at[s]]->class = class & INT32_MAX;
                sides[s].shared[at[s]]->changed = order != 0;
            }
        }
    }
}

/* Fills `shared`, leaving out the lines with which both texts begin and end. */
static void find_shared(struct side sides[2])
{
    const struct line *old = sides[OLD].lines;
    const struct line *new = sides[NEW].lines;
    const int fewer = MIN(sides[OLD].count, sides[NEW].count);
    int head = 0;
    int tail = 0;

    while (head < fewer && !compare_lines(&old[head], &new[head]))
        head++;
    while (head + tail < fewer &&
           !compare_lines(&old[sides[OLD].count - 1 - tail], &new[sides[NEW].count - 1 - tail]))
        tail++;
    for (struct side *side = sides; side < sides + 2; side++) {
        for (int i = head; i < side->count - tail; i++)
            side->shared[side->shared_count++] = &side->lines[i];
        qsort(side->shared, (size_t)side->shared_count, sizeof(struct line *), by_text);
    }
    classify(sides);
    for (struct side *side = sides; side < sides + 2; side++) {
        side->shared_count = 0;
        for (int i = head; i < side->count - tail; i++) {
            if (!side->lines[i].changed)
                side->shared[side->shared_count++] = &side->lines[i];
        }
    }
}

/* Whether the lines `x` and `y` places from a range's start, or from its end, are equal. */
static bool match_at(const struct search *search, const struct range *range, bool from_end, int x,
                     int y)
{
    x = from_end ? range->end[OLD] - 1 - x : range->start[OLD] + x;
    y = from_end ? range->end[NEW] - 1 - y : range->start[NEW] + y;
    return search->sides[OLD].shared[x]->class == search->sides[NEW].shared[y]->class;
}

/* Extends the path on the diagonal x - y = `k` by its `edits`-th edit and the equal lines after
 * that. Returns its x, or -1 if it has left the range. */
static int extend(struct search *search, const struct range *range, bool from_end, int edits, int k)
{
    const int width = range->end[OLD] - range->start[OLD];
    const int height = range->end[NEW] - range->start[NEW];
    int *reach = search->reach[from_end] + EDITS_MAX + 1;
    const int down = k < edits && reach[k + 1] - k <= height ? reach[k + 1] : -1;
    const int right =
        k > -edits && reach[k - 1] >= 0 && reach[k - 1] < width ? reach[k - 1] + 1 : -1;
    int x = edits == 0 ? 0 : MAX(down, right);

    for (--*search->budget;
         x >= 0 && x < width && x - k < height && match_at(search, range, from_end, x, x - k); x++)
        --*search->budget;
    return reach[k] = x;
}

/* Finds a point that halves the edits. If they are too many, it takes the point that is farthest
 * from the start. Returns false if the budget has run out. */
static bool find_middle(struct search *search, const struct range *range, int middle[2])
{
    const int width = range->end[OLD] - range->start[OLD];
    const int slant = width - (range->end[NEW] - range->start[NEW]);
    int farthest = -1;

    for (int round = 0; round < 2 * (EDITS_MAX + 1); round++) {
        const bool from_end = round % 2;
        const int edits = round / 2;
        const int other_edits = from_end ? edits : edits - 1;
        const int *other = search->reach[!from_end] + EDITS_MAX + 1;

        for (int k = -edits; k <= edits; k += 2) {
            const int x = extend(search, range, from_end, edits, k);
            const int facing = slant - k;
            const bool meets = x >= 0 && abs(facing) <= other_edits &&
                               (facing + other_edits) % 2 == 0 && other[facing] >= 0 &&
                               x + other[facing] >= width;

            if (*search->budget < 0)
                return false;
            if (meets || (!from_end && x >= 0 && 2 * x - k > farthest)) {
                farthest = 2 * x - k;
                middle[OLD] = from_end ? range->end[OLD] - x : range->start[OLD] + x;
                middle[NEW] = from_end ? range->end[NEW] - (x - k) : range->start[NEW] + x - k;
            }
            if (meets)
                return true;
        }
    }
    return true;
}

/* The first half has at most half of the edits, or EDITS_MAX, which bounds the recursion. */
static void mark_changes(struct search *search, struct range range)
{
    int *const start = range.start;
    int *const end = range.end;

    for (int middle[2] = {0, 0};; memcpy(start, middle, sizeof(middle))) {
        while (start[OLD] < end[OLD] && start[NEW] < end[NEW] &&
               match_at(search, &range, false, 0, 0))
            start[OLD]++, start[NEW]++;
        while (start[OLD] < end[OLD] && start[NEW] < end[NEW] &&
               match_at(search, &range, true, 0, 0))
            end[OLD]--, end[NEW]--;
        if (start[OLD] == end[OLD] || start[NEW] == end[NEW] ||
            !find_middle(search, &range, middle))
            break;
        mark_changes(search, (struct range){{start[OLD], start[NEW]}, {middle[OLD], middle[NEW]}});
    }
    for (int s = OLD; s <= NEW; s++) {
        for (int i = start[s]; i < end[s]; i++)
            search->sides[s].shared[i]->changed = true;
    }
}

static bool is_changed(const struct side *side, int line)
{
    return line < side->count && side->lines[line].changed;
}

/* Moves both positions over at most `limit` unchanged lines, and returns how many. */
static int pass_unchanged(const struct side sides[2], int at[2], int limit)
{
    int count = 0;

    for (; count < limit && at[OLD] < sides[OLD].count && !is_changed(&sides[OLD], at[OLD]) &&
           !is_changed(&sides[NEW], at[NEW]);
         count++)
        at[OLD]++, at[NEW]++;
    return count;
}

static bool pass_changed(const struct side sides[2], int at[2])
{
    const int before = at[OLD] + at[NEW];

    for (int s = OLD; s <= NEW; s++) {
        while (is_changed(&sides[s], at[s]))
            at[s]++;
    }
    return at[OLD] + at[NEW] > before;
}

static void write_line(struct buffer *hunks, char mark, const struct line *line)
{
    buffer_append(hunks, &mark, 1);
    buffer_append(hunks, line->text, line->size);
    if (line->text[line->size - 1] != '\n')
        buffer_printf(hunks, "\n\\ No newline at end of file\n");
}

static void write_hunk(const struct side sides[2], struct range hunk, struct buffer *hunks)
{
    int *const at = hunk.start;

    for (int s = OLD; s <= NEW; s++) {
        const int count = hunk.end[s] - at[s];

        buffer_printf(hunks, "%s%d", s == OLD ? "@@ -" : " +", at[s] + (count > 0));
        if (count != 1)
            buffer_printf(hunks, ",%d", count);
    }
    buffer_printf(hunks, " @@\n");
    while (at[OLD] < hunk.end[OLD] || at[NEW] < hunk.end[NEW]) {
        if (is_changed(&sides[OLD], at[OLD])) {
            write_line(hunks, '-', &sides[OLD].lines[at[OLD]++]);
        } else {
            const bool is_added = is_changed(&sides[NEW], at[NEW]);

            write_line(hunks, is_added ? '+' : ' ', &sides[NEW].lines[at[NEW]++]);
            at[OLD] += !is_added;
        }
    }
}

/* Changes with no more than two contexts between them share a hunk. */
static void write_hunks(const struct side sides[2], struct buffer *hunks)
{
    int at[2] = {0, 0};
    int gap = pass_unchanged(sides, at, INT32_MAX);

    for (struct range hunk;;) {
        for (int s = OLD; s <= NEW; s++)
            hunk.start[s] = at[s] - MIN(gap, CONTEXT);
        if (!pass_changed(sides, at))
            return;
        do {
            gap = pass_unchanged(sides, at, INT32_MAX);
        } while (gap <= 2 * CONTEXT && pass_changed(sides, at));
        for (int s = OLD; s <= NEW; s++)
            hunk.end[s] = at[s] - gap + MIN(gap, CONTEXT);
        write_hunk(sides, hunk, hunks);
    }
}

void line_diff(const struct buffer *old, const struct buffer *new, int64_t *budget,
               struct buffer *hunks)
{
    SCOPED_FREE struct search *search = memory_new(1, sizeof(*search));
    struct side *sides = search->sides;

    split(&sides[OLD], old);
    split(&sides[NEW], new);
    find_shared(sides);
    *budget = MAX(*budget, 0) +
              STEPS_PER_LINE * (int64_t)(sides[OLD].shared_count + sides[NEW].shared_count);
    search->budget = budget;
    mark_changes(search, (struct range){.end = {sides[OLD].shared_count, sides[NEW].shared_count}});
    write_hunks(sides, hunks);
    for (struct side *side = sides; side < sides + 2; side++) {
        free(side->lines);
        free(side->shared);
    }
}
