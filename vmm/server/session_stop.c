/* What a server that is stopping does with its sessions: --on-stop. sessions.h declares it. */
#include "vmm/sandbox/spec.h"
#include "vmm/server/front.h"
#include "vmm/server/log.h"
#include "vmm/server/session_table.h"

/* How many sessions are saved at once. With more, each save could pass its own time limit. */
#define PAUSERS 4

/* The ids of the running sessions, and how many of them have been begun and finished. */
static json_object *to_pause;
static atomic_size_t begun;
static atomic_size_t finished;

/* A session that cannot be saved runs on. */
static void pause_one(const char *id)
{
    SCOPED_SESSION struct session session = SESSION_NONE;
    struct error err;

    if (sessions_open(&session, id, &err) < 0 ||
        spec_part(spec_part(session.entry.spec, "snapshots"), "refused") ||
        sessions_pause(&session, false, &err) >= 0 || err.code == ERROR_NOT_FOUND)
        return;
    error_prefix(&err, "the sandbox %s was left running", id);
    log_failure("pause_failed", &err);
}

static void *pauser_main(void *unused)
{
    for (size_t i; (i = begun++) < json_length(to_pause); finished++)
        pause_one(json_text(json_object_array_get_idx(to_pause, i)));
    return unused;
}

static void pause_all(void)
{
    struct error err;

    to_pause = session_table_ids(SESSION_RUNNING, NULL);
    for (int i = 0; i < PAUSERS; i++) {
        if (thread_start(pauser_main, NULL, &err) < 0)
            log_failure("pause_failed", &err);
    }
}

/* No client knows of a new session that is still starting, so that one is always ended. */
void sessions_stop(void)
{
    if (service.on_stop == ON_STOP_PAUSE)
        pause_all();
    HOLD(&session_table.lock);
    session_table.stopped = true;
    session_table.ending_all = service.on_stop == ON_STOP_KILL;
    EACH_SESSION_RECORD (each) {
        if (session_table.ending_all || (each->stage == SESSION_STARTING && !each->resumes))
            session_thread_cancel(each, "shutdown");
    }
}

/* An idle session would outlast any drain, so only starts, saves and teardowns are waited for. */
size_t sessions_busy(void)
{
    HOLD(&session_table.lock);
    size_t count = json_length(to_pause) - finished;

    EACH_SESSION_RECORD (each)
        count += each->stage == SESSION_STARTING || each->end_reason ||
                 (session_table.ending_all && each->claimed);
    return count;
}
