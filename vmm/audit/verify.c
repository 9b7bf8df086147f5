#include "vmm/audit/verify.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "vmm/audit/head.h"
#include "vmm/audit/reader.h"
#include "vmm/base/pathname.h"
#include "vmm/base/paths.h"

#define RESET_HINT "'mayfly audit reset' sets the log aside and starts a new one"
#define ATTEMPTS_MAX 10

struct location {
    char file[PATH_MAX];
    uint64_t line; /* 0 for nowhere */
};

struct walk {
    struct audit_verification *found;
    struct seal_key *key;
    /* The records that two heads require: the head for the resolved path, and the head for the
     * log's own name. They differ if that name has become a symbolic link. */
    struct head_mark required[2];
    uint64_t written;          /* the last record that the file's head knows of */
    struct location rewritten; /* where the chain differs from a head */
    struct location beginning;
    uint64_t removed_through;
    bool head_seen;
    /* Lines without a seal, which the next record must account for. */
    struct location unsealed;
    struct sha256 unsealed_hash;
    const char *unsealed_verdict;
    bool unsealed_is_forged; /* no crash leaves such lines, so nothing can account for them */
    struct error fault;      /* the first, while reading goes on for a visitor */
};

static void set_location(struct location *location, const struct audit_line *line)
{
    snprintf(location->file, sizeof(location->file), "%s", line->file);
    location->line = line->number;
}

static int fail_at_line(const char *file, uint64_t line, const char *what, struct error *err)
{
    return fail(err, ERROR_AUDIT_BROKEN, "%s: line %" PRIu64 " %s", file, line, what);
}

static bool is_event(const struct audit_line *line, const char *event)
{
    return seal_is_event(line->text, line->size, event);
}

/* Returns the parsed record if it is that event, or else NULL. */
static json_object *parse_event(const struct audit_line *line, const char *event)
{
    struct error ignored;

    return is_event(line, event) ? json_parse_object(line->text, line->size, &ignored) : NULL;
}

/* Whether the line holds a complete JSON object, which a reader could mistake for a record. A torn
 * record never does. */
static bool closes_an_object(const struct audit_line *line)
{
    bool quoted = false;
    size_t depth = 0;

    for (const char *at = line->text; *at; at++) {
        if (quoted && *at == '\\' && at[1])
            at++;
        else if (*at == '"')
            quoted = !quoted;
        else if (!quoted && *at == '{')
            depth++;
        else if (!quoted && *at == '}' && depth > 0 && --depth == 0)
            return true;
    }
    return false;
}

/* Only a "torn" event, or the start of one, is ever written after a torn line. */
static bool begins_torn_event(const struct audit_line *line)
{
    static const char member[] = "\"event\":\"torn\",";
    const size_t size = strlen(line->text);

    return size <= SEAL_EVENT_START || !strncmp(line->text + SEAL_EVENT_START, member,
                                                MIN(size - SEAL_EVENT_START, strlen(member)));
}

static void add_unsealed(struct walk *walk, const struct audit_line *line)
{
    walk->unsealed_is_forged |=
        closes_an_object(line) || (walk->unsealed.line > 0 && !begins_torn_event(line));
    if (walk->unsealed.line == 0) {
        set_location(&walk->unsealed, line);
        sha256_begin(&walk->unsealed_hash);
        walk->unsealed_verdict = "was changed or added: it is not a whole record";
        if (!line->ended)
            walk->unsealed_verdict = "is torn: a crash, or a cut, left it unfinished. The next "
                                     "append puts that on record and goes on";
        else if (line->size > 0 && line->text[line->size - 1] == '\r')
            walk->unsealed_verdict = "was changed: its line ending has become CRLF";
    }
    sha256_add(&walk->unsealed_hash, line->text, line->size);
    sha256_add(&walk->unsealed_hash, "\n", 1);
}

static int account_for_unsealed(struct walk *walk, const struct audit_line *line, struct error *err)
{
    SCOPED_JSON json_object *record = parse_event(line, "torn");
    const char *claimed = json_get_text(record, "sha256");

    if (walk->unsealed.line == 0)
        return record ? fail_at_line(line->file, line->number,
                                     "follows a torn line that was removed", err)
                      : 0;
    if (!claimed || walk->unsealed_is_forged ||
        strcmp(claimed, sha256_end(&walk->unsealed_hash).hex) != 0)
        return fail_at_line(walk->unsealed.file, walk->unsealed.line, walk->unsealed_verdict, err);
    json_object *torn = json_new_object();
    json_set_text(torn, "file", walk->unsealed.file);
    json_set_int(torn, "line", (int64_t)walk->unsealed.line);
    json_append(walk->found->torn, torn);
    walk->unsealed.line = 0;
    return 0;
}

static int check_order(struct walk *walk, const struct audit_line *line, const struct seal *seal,
                       struct error *err)
{
    const struct audit_verification *found = walk->found;

    if (found->records == 0 && found->after)
        return strcmp(seal->previous, found->after) == 0
                   ? 0
                   : fail_at_line(line->file, line->number, "does not follow the hash given", err);
    /* Whether earlier files expired legitimately is checked at the end, in verify_once(). */
    if (found->records == 0 && is_event(line, "rotation"))
        return 0;
    if (seal->sequence != found->last.sequence + 1)
        return fail(err, ERROR_AUDIT_BROKEN,
                    "%s: line %" PRIu64 " holds record %" PRIu64 " where record %" PRIu64
                    " belongs: a line was %s or reordered",
                    line->file, line->number, seal->sequence, found->last.sequence + 1,
                    seal->sequence > found->last.sequence ? "removed" : "repeated");
    if (found->records == 0 || strcmp(seal->previous, found->last.hash) == 0)
        return 0;
    if (line->number == 1)
        return fail_at_line(line->file, 1,
                            "does not follow the file before: one of them was changed", err);
    return fail(err, ERROR_AUDIT_BROKEN,
                "%s: line %" PRIu64 " was changed and hashed again, or line %" PRIu64
                " was: one does not follow the other",
                line->file, line->number - 1, line->number);
}

/* Handles the "cut" or "unsynced" event of a writer that found records missing. */
static int check_loss_event(struct walk *walk, const struct audit_line *line, struct error *err)
{
    const bool is_cut = is_event(line, "cut");
    SCOPED_JSON json_object *record = parse_event(line, is_cut ? "cut" : "unsynced");
    int64_t found;
    int64_t head;

    if (!json_get_int(record, "found_seq", 0, INT64_MAX, &found) ||
        !json_get_int(record, "head_seq", 0, INT64_MAX, &head))
        return 0;
    if (!is_cut)
        walk->found->unsynced += (uint64_t)MAX(head - found, 0);
    if (!is_cut || (walk->found->records == 0 && walk->found->after))
        return 0;
    return fail(err, ERROR_AUDIT_BROKEN,
                "%s: line %" PRIu64 " says that the log was truncated or rewritten: record %" PRId64
                " was gone, and it ended at record %" PRId64 ". " RESET_HINT,
                line->file, line->number, head, found);
}

static bool contradicts(const struct seal *seal, const struct head_mark *set_location)
{
    if (seal->sequence == set_location->sequence)
        return strcmp(seal->hash, set_location->hash) != 0;
    return set_location->sequence > 0 && seal->sequence == set_location->sequence + 1 &&
           strcmp(seal->previous, set_location->hash) != 0;
}

static int check_line(void *context, const struct audit_line *line, struct error *err)
{
    struct walk *walk = context;
    struct audit_verification *found = walk->found;
    struct seal seal;
    int64_t through;

    if (!line->ended || !seal_parse(line->text, line->size, &seal)) {
        add_unsealed(walk, line);
        return 0;
    }
    if (account_for_unsealed(walk, line, err) < 0)
        return -1;
    if (seal_check_usable(&seal, walk->key, err) < 0)
        return fail_within(err, "%s: line %" PRIu64, line->file, line->number);
    if (!seal_holds(line->text, line->size, walk->key, &seal))
        return fail_at_line(line->file, line->number, "was changed: it does not match its hash",
                            err);
    if (check_loss_event(walk, line, err) < 0 || check_order(walk, line, &seal, err) < 0)
        return -1;
    for (size_t i = 0; i < ARRAY_LEN(walk->required) && walk->rewritten.line == 0; i++) {
        if (contradicts(&seal, &walk->required[i]))
            set_location(&walk->rewritten, line);
    }
    if (found->records++ == 0) {
        found->first = seal.sequence;
        set_location(&walk->beginning, line);
    }
    found->last = seal;
    walk->head_seen |=
        found->head && (!strcmp(found->head, seal.hash) || !strcmp(found->head, seal.previous));
    SCOPED_JSON json_object *record = parse_event(line, "retention");
    if (json_get_int(record, "removed_through", 0, INT64_MAX, &through))
        walk->removed_through = MAX(walk->removed_through, (uint64_t)through);
    return 0;
}

static int check_and_visit(void *context, const struct audit_line *line, struct error *err)
{
    struct walk *walk = context;
    struct audit_verification *found = walk->found;
    struct seal seal;

    if (!found->has_failed)
        found->has_failed = check_line(walk, line, &walk->fault) < 0;
    return line->ended && seal_parse(line->text, line->size, &seal)
               ? found->visit(found->context, line, err)
               : 0;
}

static int read_head(const char *log, struct head *head, struct error *err)
{
    char path[PATH_MAX];

    if (head_locate(log, path, err) < 0 || head_read(path, head, err) < 0)
        return fail_within(err, "the audit log %s", log);
    return 0;
}

/* Call this before reading the log. Writers advance the head after the log, so a head read first is
 * never ahead of it. */
static int read_heads(struct walk *walk, const char *path, struct error *err)
{
    char folder[PATH_MAX];
    char resolved[PATH_MAX];
    char names[2][PATH_MAX];
    struct head heads[2];
    struct error ignored;

    if (paths_state(folder, &ignored) < 0)
        return 0;
    snprintf(folder, sizeof(folder), "%.*s.", (int)(pathname_last(path) - path), path);
    if (!pathname_resolve(path, names[0]) || !pathname_resolve(folder, resolved) ||
        !pathname_fold(resolved, pathname_last(path), names[1]))
        return fail_errno(err, "cannot tell where the audit log %s leads", path);
    for (size_t i = 0; i < ARRAY_LEN(heads); i++) {
        if (read_head(names[i], &heads[i], err) < 0)
            return -1;
        walk->required[i] = head_required(&heads[i]);
        walk->found->has_kept_head |= heads[i].generation > 0;
    }
    walk->written = heads[0].written.sequence;
    return 0;
}

static int check_end(const struct walk *walk, const char *path, struct error *err)
{
    const uint64_t last = walk->found->last.sequence;
    const uint64_t required = MAX(walk->required[0].sequence, walk->required[1].sequence);

    if (walk->rewritten.line > 0)
        return fail_at_line(walk->rewritten.file, walk->rewritten.line,
                            "is not as the log's head has it: the log was rewritten or "
                            "replaced. " RESET_HINT,
                            err);
    if (last < required)
        return fail(err, ERROR_AUDIT_BROKEN,
                    "%s was truncated: it %s, but its head names record %" PRIu64 ". " RESET_HINT,
                    path, last > 0 ? "lacks its last records" : "holds no records", required);
    if (last < walk->written)
        walk->found->unsynced += walk->written - last;
    return 0;
}

static int verify_once(const struct audit_settings *settings, struct audit_verification *found,
                       struct error *err)
{
    SCOPED_SEAL_KEY struct seal_key key = {0};
    struct walk walk = {.found = found, .key = &key};
    char path[PATH_MAX];

    if (audit_locate(settings, path, err) < 0 || seal_key_read(&key, settings->key_file, err) < 0 ||
        read_heads(&walk, path, err) < 0)
        return -1;
    const int status = audit_read(path, found->visit ? check_and_visit : check_line, &walk, err);
    if (found->has_failed) {
        *err = walk.fault;
        return -1;
    }
    if (status < 0)
        return status;
    if (found->records > 0 && !found->after && found->first > walk.removed_through + 1)
        return fail(err, ERROR_AUDIT_BROKEN,
                    "%s: line 1 holds record %" PRIu64 ", and records %" PRIu64 " to %" PRIu64
                    " were removed: no retention event accounts for them",
                    walk.beginning.file, found->first, walk.removed_through + 1, found->first - 1);
    if (walk.unsealed.line > 0)
        return fail_at_line(walk.unsealed.file, walk.unsealed.line, walk.unsealed_verdict, err);
    if (check_end(&walk, path, err) < 0)
        return -1;
    if (found->records == 0)
        return fail(err, ERROR_AUDIT_BROKEN, "%s holds no records", path);
    if (found->head && !walk.head_seen)
        return fail(
            err, ERROR_AUDIT_BROKEN,
            "%s has no record with the hash %s: the log was truncated or rewritten, or that "
            "record has expired",
            path, found->head);
    return 0;
}

/* Retries if a file is removed while the log is read. If it expired, the retry passes. If it was
 * deleted, the retry fails. A visitor cannot be given the lines twice. */
int audit_verify(const struct audit_settings *settings, struct audit_verification *found,
                 struct error *err)
{
    const struct audit_verification blank = *found;

    for (int attempt = 1;; attempt++) {
        const int status = verify_once(settings, found, err);

        if (status != AUDIT_READ_FILE_GONE || attempt == ATTEMPTS_MAX || found->visit)
            return status < 0 ? -1 : 0;
        json_object_array_del_idx(found->torn, 0, json_length(found->torn));
        *found = blank;
    }
}
