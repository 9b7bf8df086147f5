/* The service filesystem.Filesystem. */
#include "vmm/server/api/e2b/entries.h"
#include "vmm/server/api/e2b/members.h"
#include "vmm/server/api/e2b/routes.h"
#include "vmm/server/api/e2b/rpc.h"
#include "vmm/server/api/e2b/watchers.h"

/* Takes `arguments`. `key` names the request's path, which is the user's home if it is left out. */
static struct session_file *open_call(struct rpc *rpc, const char *call, const char *key,
                                      json_object *arguments, struct error *err)
{
    SCOPED_JSON json_object *taken = arguments;
    const char *path;

    if (member_text(rpc->request, key, &path, err) < 0)
        return NULL;
    return session_file_open(rpc->sandbox->session, call, path ? path : "", rpc->user, TAKE(taken),
                             err);
}

/* Takes `opened`, which may be NULL. */
static json_object *answer_entry(struct session_file *opened, struct error *err)
{
    SCOPED_SESSION_FILE struct session_file *file = opened;
    struct session_entry entry;

    if (!file || session_file_finish(file, &entry, err) < 0)
        return NULL;
    return json_wrap("entry", entry_message(&entry));
}

static json_object *stat_path(struct rpc *rpc, struct error *err)
{
    return answer_entry(open_call(rpc, "stat", "path", NULL, err), err);
}

static json_object *make_folder(struct rpc *rpc, struct error *err)
{
    return answer_entry(open_call(rpc, "make_folder", "path", NULL, err), err);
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
    return answer_entry(open_call(rpc, "move", "source", arguments, err), err);
}

static json_object *remove_path(struct rpc *rpc, struct error *err)
{
    SCOPED_SESSION_FILE struct session_file *file =
        needed_path(rpc, "path", err) ? open_call(rpc, "remove", "path", NULL, err) : NULL;

    return file && session_file_finish(file, NULL, err) == 0 ? json_new_object() : NULL;
}

static json_object *list_folder(struct rpc *rpc, struct error *err)
{
    int64_t depth;

    if (member_number(rpc->request, "depth", UINT32_MAX, &depth, err) < 0)
        return NULL;
    SCOPED_SESSION_FILE struct session_file *file =
        open_call(rpc, "list", "path", json_wrap("depth", json_object_new_int64(depth)), err);
    json_object *entries = file ? entries_gather(rpc->x, file, false, err) : NULL;
    return entries ? json_wrap("entries", entries) : NULL;
}

static struct session_file *open_watch(struct rpc *rpc, struct error *err)
{
    bool recursive;
    bool entries;

    if (member_flag(rpc->request, "recursive", &recursive, err) < 0 ||
        member_flag(rpc->request, "includeEntry", &entries, err) < 0)
        return NULL;
    json_object *arguments = json_new_object();
    json_set_flag(arguments, "recursive", recursive);
    json_set_flag(arguments, "entries", entries);
    return open_call(rpc, "watch", "path", arguments, err);
}

static int pass_change(struct rpc *rpc, struct session_file *watch, struct error *err)
{
    struct session_item item;
    int found = session_file_await(watch, exchange_gone(rpc->x), rpc_wake(rpc), err);

    if (found > 0)
        found = session_file_next(watch, &item, err);
    if (found < 0 ||
        (found && rpc_send(rpc, json_wrap("filesystem", change_message(&item)), err) < 0))
        return -1;
    return rpc_idle(rpc, json_wrap("keepalive", json_new_object()), err);
}

static json_object *watch_folder(struct rpc *rpc, struct error *err)
{
    SCOPED_SESSION_FILE struct session_file *watch = open_watch(rpc, err);
    int status = watch ? rpc_send(rpc, json_wrap("start", json_new_object()), err) : -1;

    while (status == 0)
        status = pass_change(rpc, watch, err);
    return NULL;
}

static json_object *create_watcher(struct rpc *rpc, struct error *err)
{
    struct session_file *watch = open_watch(rpc, err);

    if (!watch)
        return NULL;
    json_object *answer = json_new_object();
    json_set_text(answer, "watcherId", watchers_add(rpc->sandbox->watchers, watch).text);
    return answer;
}

static const char *watcher_id(const struct rpc *rpc)
{
    return json_text(member_find(rpc->request, "watcherId"));
}

static json_object *poll_watcher(struct rpc *rpc, struct error *err)
{
    json_object *changes = watchers_poll(rpc->sandbox->watchers, rpc->x, watcher_id(rpc), err);

    return changes ? json_wrap("events", changes) : NULL;
}

static json_object *remove_watcher(struct rpc *rpc, struct error *err)
{
    return watchers_remove(rpc->sandbox->watchers, watcher_id(rpc), err) < 0 ? NULL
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
