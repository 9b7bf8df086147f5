#include "vmm/review/task_log.h"

#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/sandbox/audit_context.h"
#include "vmm/sandbox/spec.h"

/* The open calls' records together, in bytes of JSON. That is thousands of calls. Past it, the
 * oldest is ended early, and its later events come without their request. */
#define HELD_MAX (8 * MIB)
#define EGRESS_WEIGHT 512
#define CALL_WEIGHT 256

struct reader {
    const struct task_query *query;
    task_visitor *visit;
    void *context;
    struct task_chain *chain;
    char *task_member;  /* as a line has it */
    json_object *calls; /* by id, oldest first. Each value's userdata is its struct task_call. */
    size_t held;
    uint64_t requests;
    bool has_found;
    struct error failure; /* the visitor's */
};

const char *record_text(json_object *record, const char *key)
{
    return json_get_text(record, key) ?: "";
}

json_object *record_list(json_object *record, const char *key)
{
    return json_get(record, key, json_type_array);
}

json_object *record_item(json_object *list, size_t index)
{
    return index < json_length(list) ? json_object_array_get_idx(list, index) : NULL;
}

bool record_is(json_object *record, const char *key, const char *text)
{
    return !strcmp(record_text(record, key), text);
}

/* After the visitor has failed it is not called again, and reading stops at the end of the line. */
static void deliver(struct reader *reader, struct task_call *call, const char *name,
                    json_object *record)
{
    const struct task_event event = {call, name, record, reader->chain->found.has_failed};
    struct error err;

    if (!reader->failure.code && reader->visit(reader->context, &event, &err) < 0)
        reader->failure = err;
}

static void add_weight(struct reader *reader, struct task_call *call, ssize_t weight)
{
    call->weight += (size_t)weight;
    reader->held += (size_t)weight;
}

static struct task_call *find_call(const struct reader *reader, const char *id)
{
    json_object *entry = json_get(reader->calls, id, json_type_object);

    return entry ? json_object_get_userdata(entry) : NULL;
}

static struct task_call *open_call(struct reader *reader, const char *id)
{
    struct task_call *call = memory_new(1, sizeof(*call));
    json_object *entry = json_new_object();

    *call = (struct task_call){text_copy(id), .open_egress = json_new_object()};
    json_object_set_userdata(entry, call, NULL);
    json_set(reader->calls, id, entry);
    add_weight(reader, call, CALL_WEIGHT + (ssize_t)strlen(id));
    return call;
}

static void end_call(struct reader *reader, struct task_call *call)
{
    json_object_object_foreach (call->open_egress, number, record) {
        (void)number;
        deliver(reader, call, "egress", record);
    }
    deliver(reader, call, "end", NULL);
    reader->held -= call->weight;
    json_object_object_del(reader->calls, call->id);
    json_release(&call->request);
    json_release(&call->decision);
    json_release(&call->open_egress);
    free(call->id);
    free(call);
}

static void end_oldest_call(struct reader *reader)
{
    const struct json_object_iterator first = json_object_iter_begin(reader->calls);

    end_call(reader, json_object_get_userdata(json_object_iter_peek_value(&first)));
}

static void copy_members(json_object *to, json_object *from, const char *const *keys)
{
    json_object *value;

    for (; *keys; keys++) {
        if (json_object_object_get_ex(from, *keys, &value))
            json_set(to, *keys, json_object_get(value));
    }
}

static void join_egress(struct reader *reader, struct task_call *call, json_object *record)
{
    static const char *const of_denial[] = {"verdict", "reason", NULL};
    static const char *const of_end[] = {"time", "status", "sent", "received", "error", NULL};
    SCOPED_FREE char *number = text_format("%lld", (long long)spec_number(record, "request"));
    json_object *allowed = spec_part(call->open_egress, number);
    const bool is_end = record_is(record, "event", "egress_end");

    if (allowed)
        copy_members(allowed, record, is_end ? of_end : of_denial);
    if (allowed && is_end) {
        deliver(reader, call, "egress", allowed);
        json_object_object_del(call->open_egress, number);
        add_weight(reader, call, -EGRESS_WEIGHT);
    } else if (!allowed && record_is(record, "verdict", "allow")) {
        json_set(call->open_egress, number, json_object_get(record));
        add_weight(reader, call, EGRESS_WEIGHT);
    } else if (!allowed && !is_end) {
        deliver(reader, call, "egress", record);
    }
}

static void hold(struct reader *reader, struct task_call *call, json_object **slot,
                 json_object *record)
{
    SCOPED_JSON json_object *earlier = *slot;

    if (earlier)
        add_weight(reader, call, -(ssize_t)strlen(json_format(earlier, false, NULL)));
    /* With "input": "full" this can be megabytes, and has been delivered. */
    json_object_object_del(record, "input");
    add_weight(reader, call, (ssize_t)strlen(json_format(record, false, NULL)));
    *slot = json_object_get(record);
}

/* Returns whether the call can have more events. */
static bool follow_call(struct reader *reader, struct task_call *call, json_object *record)
{
    const char *name = record_text(record, "event");

    if (!strcmp(name, "egress") || !strcmp(name, "egress_end")) {
        join_egress(reader, call, record);
        return true;
    }
    if (!strcmp(name, "request")) {
        call->number = ++reader->requests;
        call->request = record;
        deliver(reader, call, name, record);
        call->request = NULL;
        hold(reader, call, &call->request, record);
        return true;
    }
    deliver(reader, call, name, record);
    if (!strcmp(name, "decision") && !call->has_started)
        hold(reader, call, &call->decision, record);
    call->was_denied |= !call->has_started &&
                        (record_is(record, "verdict", "deny") ||
                         (!strcmp(name, "approval") && !record_is(record, "answer", "allowed")));
    call->has_started |= !strcmp(name, "start");
    call->has_result |= !strcmp(name, "result");
    if (!strcmp(name, "teardown") || !strcmp(name, "build"))
        return false;
    return call->has_started || (call->request && !call->has_result);
}

static bool is_of_task(const struct task_query *query, json_object *record)
{
    json_object *caller = spec_part(record, "caller");
    /* Whoever has a key's task forgotten is its caller. */
    json_object *owner = record_is(record, "event", "task_forgotten") ? record : caller;

    if (!record_is(record, "task", query->task))
        return false;
    if (query->without_key)
        return caller && !json_get_text(owner, "key_id");
    return !query->key || record_is(owner, "key_id", query->key) ||
           record_is(owner, owner == record ? "key_name" : "key", query->key);
}

/* A quick test that spares parsing most lines. A quotation mark inside a string is escaped, so the
 * first "id" in a line is the record's own. */
static bool may_be_of_task(const struct reader *reader, const char *line)
{
    static const char opening[] = "\"id\":\"";
    const char *id = strstr(line, opening);

    if (strstr(line, reader->task_member))
        return true;
    if (!id)
        return false;
    id += strlen(opening);
    SCOPED_FREE char *text = text_copy_n(id, strcspn(id, "\""));
    return find_call(reader, text);
}

static int read_line(void *context, const struct audit_line *line, struct error *err)
{
    struct reader *reader = context;

    if (!may_be_of_task(reader, line->text))
        return 0;
    SCOPED_JSON json_object *record = json_parse_object(line->text, line->size, err);
    if (!record) {
        error_prefix(err, "%s: line %llu", line->file, (unsigned long long)line->number);
        /* A line that was damaged is the chain's fault, which has been noted. */
        return reader->chain->found.has_failed ? 0 : -1;
    }
    struct task_call *call = find_call(reader, record_text(record, "id"));
    /* A resume, and a stored run after a restart, ask again under the same id. */
    if (call && record_is(record, "event", "request"))
        end_call(reader, TAKE(call));
    if (!call && is_of_task(reader->query, record))
        call = open_call(reader, record_text(record, "id"));
    reader->has_found |= call != NULL;
    if (call && !follow_call(reader, call, record))
        end_call(reader, call);
    while (reader->held > HELD_MAX)
        end_oldest_call(reader);
    *err = reader->failure;
    return err->code ? -1 : 0;
}

static int fail_not_found(const struct task_query *query, const struct task_chain *chain,
                          struct error *err)
{
    char path[PATH_MAX];

    if (chain->fault.code) {
        *err = chain->fault;
        return fail_within(err, "found no record of the task '%s'", query->task);
    }
    if (audit_locate(&query->log, path, err) < 0)
        return -1;
    return fail(err, ERROR_NOT_FOUND, "%s has no record of the task '%s'%s%s", path, query->task,
                query->key ? " for the key " : "", query->key ?: "");
}

int task_log_read(const struct task_query *query, task_visitor *visit, void *context,
                  struct task_chain *chain, struct error *err)
{
    if (!query->task)
        return fail(err, ERROR_BAD_USAGE, "name the task, with --task ID");
    if (audit_context_check_task(query->task, err) < 0)
        return -1;
    SCOPED_JSON json_object *task = json_object_new_string(query->task);
    SCOPED_FREE char *member = text_format("\"task\":%s", json_format(task, false, NULL));
    SCOPED_JSON json_object *calls = json_new_object();
    SCOPED_JSON json_object *torn = json_new_array();
    struct reader reader = {query, visit, context, chain, member, .calls = calls};

    *chain = (struct task_chain){.found = {.visit = read_line, .context = &reader, .torn = torn}};
    if (audit_verify(&query->log, &chain->found, err) < 0)
        chain->fault = *err;
    chain->torn_lines = json_length(torn);
    chain->found.context = chain->found.torn = NULL;
    while (json_object_object_length(calls) > 0)
        end_oldest_call(&reader);
    *err = reader.failure;
    if (err->code)
        return -1;
    return reader.has_found ? 0 : fail_not_found(query, chain, err);
}
