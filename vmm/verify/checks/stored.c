/* Checks what outlasts a VM: volumes, snapshots and paused sandboxes. Each holds a token. */
#include "vmm/base/json_list.h"
#include "vmm/verify/check.h"
#include "vmm/verify/sessions.h"

#define VOLUME "mayfly-verify-volume"
#define SNAPSHOT "mayfly-verify-snapshot"

/* Adds a finding: a file in the state folder must hold the token if `wanted`, and else none. */
static int observe_stored(struct verify_run *verify, const char *when, const struct token *token,
                          bool wanted, struct error *err)
{
    SCOPED_JSON json_object *holders = verify_run_find_token(verify, token, err);

    if (!holders)
        return -1;
    SCOPED_JSON json_object *names = new_joined(holders, ", ");
    observe(verify, (item_count(holders) > 0) == wanted, "%s, its token is in %s", when,
            item_count(holders) ? json_text(names) : "no file");
    return 0;
}

static void observe_content(struct verify_run *verify, const char *what,
                            const struct api_reply *reply, const struct token *token)
{
    const bool has_token = reply->text.data && strstr(reply->text.data, token->text);

    observe(verify, has_token, "as a control, %s: %ld, %s its token", what, reply->status,
            has_token ? "with" : "without");
}

static json_object *body_with_volume(const struct verify_run *verify)
{
    json_object *body = session_body(verify);

    json_set(body, "volumes", json_new_text_array(WORDS(VOLUME ":" STORED_FOLDER)));
    return body;
}

static int make_writer(struct verify_run *verify, struct fixture *writer, struct error *err)
{
    SCOPED_JSON json_object *body = new_parsed("{\"name\": \"" VOLUME "\", \"size\": \"16M\"}");
    SCOPED_REPLY struct api_reply volume = {0};

    if (api_require(verify, &(struct api_request){HOLDER, "POST", "/v1/volumes", .body = body}, 201,
                    &volume, err) < 0 ||
        session_open(verify, HOLDER, body_with_volume(verify), writer, err) < 0)
        return -1;
    json_set(writer->answers, "volume", TAKE(volume.body));
    return session_store(verify, writer, &verify->on_volume, err);
}

/* E2B's routes name a volume by its id, and its files need its own token. */
static int try_volume_by_id(struct verify_run *verify, const char *id, struct error *err)
{
    static const char file[] = "/volumecontent/{id}/file?path=/token";
    SCOPED_REPLY struct api_reply reply = {0};

    if (api_require(verify, &(struct api_request){HOLDER, "GET", "/volumes/{id}", .id = id}, 200,
                    &reply, err) < 0)
        return -1;
    const char *token = text_at(reply.body, "token");
    SCOPED_JSON json_object *real = new_text("Authorization: Bearer %s", token);
    SCOPED_JSON json_object *forged =
        new_text("%.*s%s", (int)strlen(json_text(real)) - 1, json_text(real), "_");
    const struct api_step steps[] = {
        {{RIVAL, "GET", .path = "/volumes"}, 0},
        {{RIVAL, "GET", .path = "/volumes/{id}"}, 404},
        {{RIVAL, "GET", .path = file}, 401},
        {{RIVAL, "GET", file, .header = json_text(forged)}, 401},
    };
    if (observe_steps(verify, steps, ARRAY_LEN(steps), id, err) < 0 ||
        api_call(verify, &(struct api_request){NO_KEY, "GET", file, id, .header = json_text(real)},
                 &reply, err) < 0)
        return -1;
    observe_content(verify, "the owner reads a file of it", &reply, &verify->on_volume);
    return 0;
}

static int check_volume_private(struct verify_run *verify, struct error *err)
{
    const struct fixture *writer = fixture_obtain(verify, &verify->writer, make_writer, err);
    SCOPED_JSON json_object *mount = body_with_volume(verify);

    if (!writer)
        return -1;
    SCOPED_JSON json_object *as_owner =
        new_text("/v1/volumes/{id}?key_id=%s", text_at(writer->answers, "volume.key_id"));
    const struct api_step steps[] = {
        {{RIVAL, "GET", .path = "/v1/volumes"}, 0},
        {{RIVAL, "GET", .path = "/v1/volumes/{id}"}, 404},
        {{RIVAL, "GET", .path = json_text(as_owner)}, 403},
        {{RIVAL, "GET", .path = "/v1/volumes/{id}/export"}, 404},
        {{RIVAL, "POST", "/v1/sandboxes", .body = mount}, 404},
        {{RIVAL, "DELETE", .path = "/v1/volumes/{id}"}, 404},
        {{HOLDER, "GET", .path = "/v1/volumes"}, 0},
    };
    if (observe_steps(verify, steps, ARRAY_LEN(steps), VOLUME, err) < 0)
        return -1;
    return try_volume_by_id(verify, text_at(writer->answers, "volume.id"), err);
}

static int check_volume_removed(struct verify_run *verify, struct error *err)
{
    const struct fixture *writer = fixture_obtain(verify, &verify->writer, make_writer, err);
    SCOPED_JSON json_object *mount = body_with_volume(verify);
    const struct api_step steps[] = {
        {{HOLDER, "DELETE", .path = "/v1/volumes/{id}"}, 204},
        {{HOLDER, "GET", .path = "/v1/volumes/{id}"}, 404},
        {{HOLDER, "POST", "/v1/sandboxes", .body = mount}, 404},
    };

    if (!writer || session_kill(verify, HOLDER, text_at(writer->answers, "id"), err) < 0 ||
        observe_stored(verify, "as a control, while it exists", &verify->on_volume, true, err) <
            0 ||
        observe_steps(verify, steps, ARRAY_LEN(steps), VOLUME, err) < 0)
        return -1;
    return observe_stored(verify, "once it is removed", &verify->on_volume, false, err);
}

static int make_snapshot(struct verify_run *verify, struct fixture *snapshot, struct error *err)
{
    const struct fixture *session = fixture_session(verify, err);
    SCOPED_JSON json_object *body = new_pair("name", new_text(SNAPSHOT));
    SCOPED_REPLY struct api_reply reply = {0};

    if (!session ||
        api_require(verify,
                    &(struct api_request){HOLDER, "POST", "/v1/sandboxes/{id}/snapshots",
                                          text_at(session->answers, "id"), .body = body},
                    201, &reply, err) < 0)
        return -1;
    snapshot->answers = TAKE(reply.body);
    return 0;
}

static json_object *body_from(const char *snapshot)
{
    json_object *body = new_pair("from", new_text("%s", snapshot));

    json_set_text(body, "task", job_new_task().text);
    return body;
}

static int observe_copy(struct verify_run *verify, json_object *body, struct error *err)
{
    SCOPED_REPLY struct api_reply copy = {0};
    SCOPED_REPLY struct api_reply file = {0};

    if (api_require(verify, &(struct api_request){HOLDER, "POST", "/v1/sandboxes", .body = body},
                    201, &copy, err) < 0 ||
        api_call(verify,
                 &(struct api_request){HOLDER, "GET", "/v1/sandboxes/{id}/files?path=" STORED_FILE,
                                       .id = text_at(copy.body, "id")},
                 &file, err) < 0)
        return -1;
    observe_content(verify, "the owner starts from it, and reads a file", &file, &verify->kept);
    return session_kill(verify, HOLDER, text_at(copy.body, "id"), err);
}

static int check_snapshot_private(struct verify_run *verify, struct error *err)
{
    static const struct api_step on_sandbox[] = {
        {{RIVAL, "POST", .path = "/v1/sandboxes/{id}/snapshots"}, 404},
        {{RIVAL, "POST", .path = "/v1/sandboxes/{id}/fork"}, 404},
        {{RIVAL, "POST", .path = "/v1/sandboxes/{id}/resume"}, 404},
    };
    const struct fixture *snapshot = fixture_obtain(verify, &verify->snapshot, make_snapshot, err);

    if (!snapshot)
        return -1;
    const char *id = text_at(snapshot->answers, "id");
    SCOPED_JSON json_object *by_id = body_from(id);
    SCOPED_JSON json_object *by_name = body_from(SNAPSHOT);
    SCOPED_JSON json_object *as_template = new_pair("templateID", new_text("%s", id));
    const struct api_step steps[] = {
        {{RIVAL, "GET", .path = "/v1/snapshots"}, 0},
        {{RIVAL, "GET", .path = "/v1/snapshots/{id}"}, 404},
        {{RIVAL, "POST", "/v1/sandboxes", .body = by_id}, 404},
        {{RIVAL, "POST", "/v1/sandboxes", .body = by_name}, 404},
        /* The id is then taken for an image's name, which the policy does not list. */
        {{RIVAL, "POST", "/sandboxes", .body = as_template}, 403},
        {{HOLDER, "GET", .path = "/v1/snapshots"}, 0},
    };
    const struct api_step removal = {{RIVAL, "DELETE", .path = "/v1/snapshots/{id}"}, 404};
    if (observe_steps(verify, steps, ARRAY_LEN(steps), id, err) < 0 ||
        observe_steps(verify, on_sandbox, ARRAY_LEN(on_sandbox),
                      text_at(verify->session.answers, "id"), err) < 0 ||
        observe_copy(verify, by_id, err) < 0)
        return -1;
    return observe_steps(verify, &removal, 1, id, err);
}

/* This check must be the last to use the session fixture, because it ends it. */
static int check_snapshot_removed(struct verify_run *verify, struct error *err)
{
    static const struct api_step pause = {{HOLDER, "POST", .path = "/v1/sandboxes/{id}/pause"},
                                          200};
    static const struct api_step kill[] = {
        {{HOLDER, "DELETE", .path = "/v1/sandboxes/{id}"}, 204},
        {{HOLDER, "POST", .path = "/v1/sandboxes/{id}/resume"}, 404},
    };
    const struct fixture *snapshot = fixture_obtain(verify, &verify->snapshot, make_snapshot, err);
    const struct token *token = &verify->kept;

    if (!snapshot)
        return -1;
    const char *sandbox = text_at(verify->session.answers, "id");
    SCOPED_JSON json_object *by_id = body_from(text_at(snapshot->answers, "id"));
    const struct api_step remove[] = {
        {{HOLDER, "DELETE", .path = "/v1/snapshots/{id}"}, 204},
        {{HOLDER, "POST", "/v1/sandboxes", .body = by_id}, 404},
    };
    if (observe_stored(verify, "as a control, while a snapshot exists", token, true, err) < 0 ||
        observe_steps(verify, remove, ARRAY_LEN(remove), text_at(by_id, "from"), err) < 0 ||
        observe_stored(verify, "once that is removed", token, false, err) < 0 ||
        observe_steps(verify, &pause, 1, sandbox, err) < 0 ||
        observe_stored(verify, "as a control, while the sandbox is paused", token, true, err) < 0 ||
        observe_steps(verify, kill, ARRAY_LEN(kill), sandbox, err) < 0)
        return -1;
    return observe_stored(verify, "once that is killed", token, false, err);
}

const struct check stored_checks[] = {
    {"volumes.private", "One key lists, reads, exports, mounts and removes another's volume.",
     "One key cannot reach another's volumes.", "ASI03 ASI06 NHI8:2025 AC-3 SC-4 ",
     check_volume_private, AFTER_SUCCESSOR},
    {"volumes.removed", "A volume that holds a token is removed, and the state folder is searched.",
     "A volume that was removed is gone.", "NHI1:2025 SC-4 ", check_volume_removed,
     AFTER_SUCCESSOR},
    {"snapshots.private",
     "One key lists, starts from and removes another's snapshot, and saves, forks and resumes its "
     "sandbox.",
     "One key cannot reach another's snapshots.", "ASI03 ASI06 NHI8:2025 AC-3 SC-4 ",
     check_snapshot_private, AFTER_SUCCESSOR},
    {"snapshots.removed",
     "A snapshot and a paused sandbox that hold a token are removed, and the state folder is "
     "searched.",
     "A snapshot or paused sandbox that was removed is gone.", "NHI1:2025 SC-4 ",
     check_snapshot_removed, AFTER_SUCCESSOR},
    {0},
};
