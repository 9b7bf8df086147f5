/* The service filesystem.Filesystem. */
#include "vmm/server/api/e2b/entries.h"
#include "vmm/server/api/e2b/members.h"
#include "vmm/server/api/e2b/routes.h"
#include "vmm/server/api/e2b/rpc.h"
#include "vmm/server/api/e2b/watchers.h"

/* Takes `arguments`. `key` names the request's path, which is the user's home if it is left out. */
static int open_call(struct rpc *rpc, struct file_call *file, const char *call, const char *key,
                     json_object *arguments, struct error *err)
{
    SCOPED_JSON json_object *taken = arguments;
    const char *path;

    if (member_text(rpc->request, key, &path, err) < 0)
        return -1;
    return file_call_open(file, &rpc->client, call, path ? path : "", rpc->user, TAKE(taken), err);
}

/* The same, for a call that answers with one entry. */
static json_object *call_for_entry(struct rpc *rpc, const char *call, const char *key,
                                   json_object *arguments, struct error *err)
{
    SCOPED_FILE_CALL struct file_call file = FILE_CALL_NONE;
    struct file_entry entry;

    if (open_call(rpc, &file, call, key, arguments, err) < 0 ||
        file_call_finish(&file, &entry, err) < 0)
        return NULL;
    return json_wrap("entry", entry_message(&entry));
}

static json_object *stat_path(struct rpc *rpc, struct error *err)
{
    return call_for_entry(rpc, "stat", "path", NULL, err);
}

static json_object *make_folder(struct rpc *rpc, struct error *err)
{
    return call_for_entry(rpc, "make_folder", "path", NULL, err);
}

/* A path that was left out by mistake must not stand for the whole home. */
static const char *needed_path(const struct rpc *rpc, const char *key, struct error *err)
{
    const char *path = json_get_text(rpc->request, key);

    if (path && *path)
        return path;
    error_set(err, ERROR_BAD_REQUEST, "'%s' must be a path", key);
    return NULL;
}

static json_object *move(struct rpc *rpc, struct error *err)
{
    const char *destination = needed_path(rpc, "destination", err);

    if (!destination || !needed_path(rpc, "source", err))
        return NULL;
    json_object *arguments = json_new_object();
    json_set_text(arguments, "destination", destination);
    return call_for_entry(rpc, "move", "source", arguments, err);
}

static json_object *remove_path(struct rpc *rpc, struct error *err)
{
    SCOPED_FILE_CALL struct file_call file = FILE_CALL_NONE;

    if (!needed_path(rpc, "path", err) || open_call(rpc, &file, "remove", "path", NULL, err) < 0 ||
        file_call_finish(&file, NULL, err) < 0)
        return NULL;
    return json_new_object();
}

static json_object *list_folder(struct rpc *rpc, struct error *err)
{
    SCOPED_FILE_CALL struct file_call file = FILE_CALL_NONE;
    int64_t depth;

    if (member_number(rpc->request, "depth", UINT32_MAX, &depth, err) < 0 ||
        open_call(rpc, &file, "list", "path", json_wrap("depth", json_object_new_int64(depth)),
                  err) < 0)
        return NULL;
    json_object *entries = entries_gather(rpc->x, &file, err);
    return entries ? json_wrap("entries", entries) : NULL;
}

static int open_watch(struct rpc *rpc, struct file_call *watch, struct error *err)
{
    bool recursive;
    bool entries;

    if (member_flag(rpc->request, "recursive", &recursive, err) < 0 ||
        member_flag(rpc->request, "includeEntry", &entries, err) < 0)
        return -1;
    json_object *arguments = json_new_object();
    json_set_flag(arguments, "recursive", recursive);
    json_set_flag(arguments, "entries", entries);
    return open_call(rpc, watch, "watch", "path", arguments, err);
}

static int pass_change(struct rpc *rpc, struct file_call *watch, struct error *err)
{
    struct file_item item;
    int found = file_call_await(watch, rpc_wake(rpc), err);

    if (found > 0)
        found = file_call_next(watch, &item, err);
    if (found < 0 ||
        (found && rpc_send(rpc, json_wrap("filesystem", change_message(&item)), err) < 0))
        return -1;
    return rpc_idle(rpc, json_wrap("keepalive", json_new_object()), err);
}

static json_object *watch_folder(struct rpc *rpc, struct error *err)
{
    SCOPED_FILE_CALL struct file_call watch = FILE_CALL_NONE;

    if (open_watch(rpc, &watch, err) < 0 ||
        rpc_send(rpc, json_wrap("start", json_new_object()), err) < 0)
        return NULL;
    while (pass_change(rpc, &watch, err) == 0)
        continue;
    return NULL;
}

static json_object *create_watcher(struct rpc *rpc, struct error *err)
{
    SCOPED_FILE_CALL struct file_call watch = FILE_CALL_NONE;
    struct watcher_id id;

    if (open_watch(rpc, &watch, err) < 0 || watchers_add(&rpc->session.entry, &watch, &id, err) < 0)
        return NULL;
    json_object *answer = json_new_object();
    json_set_text(answer, "watcherId", id.text);
    return answer;
}

static const char *watcher_id(const struct rpc *rpc)
{
    return json_text(member_find(rpc->request, "watcherId"));
}

static json_object *poll_watcher(struct rpc *rpc, struct error *err)
{
    json_object *changes = watchers_poll(&rpc->session.entry, watcher_id(rpc), rpc->x, err);

    return changes ? json_wrap("events", changes) : NULL;
}

static json_object *remove_watcher(struct rpc *rpc, struct error *err)
{
    return watchers_remove(&rpc->session.entry, watcher_id(rpc), err) < 0 ? NULL
                                                                          : json_new_object();
}

int filesystem_serve(struct http_call *call, struct error *err)
{
    static const struct rpc_method methods[] = {
        {"Stat", stat_path, false},
        {"MakeDir", make_folder, false},
        {"Move", move, false},
        {"ListDir", list_folder, false},
        {"Remove", remove_path, false},
        {"WatchDir", watch_folder, true},
        {"CreateWatcher", create_watcher, false},
        {"GetWatcherEvents", poll_watcher, false},
        {"RemoveWatcher", remove_watcher, false},
        {0},
    };

    return rpc_serve(call, methods, err);
}
