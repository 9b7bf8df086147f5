#include "vmm/verify/api.h"

#include <curl/curl.h>
#include <fcntl.h>
#include <poll.h>

#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/verify/check.h"

#define TIMEOUT_SECONDS 900L
#define REPLY_MAX (16 * MIB)

static const char *const key_names[] = {[OWNER] = OWNER_KEY_NAME,
                                        [OTHER_CLIENT] = OTHER_KEY_NAME,
                                        [HOLDER] = "holder",
                                        [RIVAL] = "rival"};

static int create_key(struct verify_run *verify, json_object *known, enum api_caller caller,
                      struct error *err)
{
    const char *name = key_names[caller];
    SCOPED_JOB struct job job = JOB_NONE;
    json_object *arguments = json_new_text_array(
        WORDS("key", "create", name, "--keys", verify_run_path(verify, API_KEYS)));

    if (caller >= HOLDER) {
        json_append_text(arguments, "--policy");
        json_append_text(arguments, verify_run_path(verify, SESSIONS_POLICY));
    }
    if (job_spawn(verify, &job, arguments, NULL, err) < 0 || job_end(verify, &job, err) < 0)
        return -1;
    if (job.unread.size == 0)
        return job_fail_with_stderr(&job, err);
    json_set(known, name, new_text("%.*s", (int)strcspn(job.unread.data, "\n"), job.unread.data));
    return 0;
}

/* Waits for the server's "listening" log event, which names the port that it chose. */
static int await_address(struct job *job, json_object *known, struct error *err)
{
    const int64_t deadline = clock_now() + TIMEOUT_SECONDS * SECOND;
    char log[16 * KIB];

    while (fd_wait(job->process.pidfd, POLLIN, clock_now() + 10 * MILLISECOND) < 0 &&
           clock_now() < deadline) {
        char *rest =
            fd_read_text(AT_FDCWD, fd_path(job->errors).text, log, sizeof(log)) > 0 ? log : NULL;
        for (const char *line; (line = strsep(&rest, "\n"));) {
            SCOPED_JSON json_object *event = json_parse_object(line, strlen(line), err);
            if (text_equals(event, "event", "listening")) {
                json_set_text(known, "address", text_at(event, "address"));
                return 0;
            }
        }
    }
    return job_fail_with_stderr(job, err);
}

int api_start_server(struct verify_run *verify, struct job *job, const struct job_host *host,
                     json_object *known, struct error *err)
{
    json_object *arguments = json_new_text_array(WORDS(
        "serve", "--listen", "127.0.0.1:0", "--policy", verify_run_path(verify, RELAXED_POLICY),
        "--engine", verify->engine, "--pool", "0", "--on-stop", "kill"));

    if (!host->api_key) {
        json_append_text(arguments, "--keys");
        json_append_text(arguments, verify_run_path(verify, API_KEYS));
    }
    if (verify->options->shared.request.allow_weak_jail)
        json_append_text(arguments, "--allow-weak-jail");
    return job_spawn(verify, job, arguments, host, err) < 0 ? -1 : await_address(job, known, err);
}

static int start_server(struct verify_run *verify, struct fixture *server, struct error *err)
{
    server->answers = json_new_object();
    for (enum api_caller caller = OWNER; caller <= RIVAL; caller++) {
        if (create_key(verify, server->answers, caller, err) < 0)
            return -1;
    }
    /* The check "supervisor.secrets" reads the memory of one of its supervisors. */
    return api_start_server(verify, &server->job, &(struct job_host){.stays_dumpable = true},
                            server->answers, err);
}

void api_reply_free(struct api_reply *reply)
{
    buffer_free(&reply->text);
    json_release(&reply->body);
}

static size_t keep_reply(char *data, size_t size, size_t count, void *text)
{
    if (((struct buffer *)text)->size > REPLY_MAX)
        return 0;
    buffer_append(text, data, size * count);
    return size * count;
}

static int check_interrupt(void *verify, curl_off_t a, curl_off_t b, curl_off_t c, curl_off_t d)
{
    (void)a, (void)b, (void)c, (void)d;
    return fd_wait(((struct verify_run *)verify)->interrupt, POLLIN, 0) == 0;
}

const char *api_key_of(const struct verify_run *verify, enum api_caller caller)
{
    return text_at(verify->server.answers, key_names[caller]);
}

static struct curl_slist *make_headers(const struct verify_run *verify,
                                       const struct api_request *request)
{
    struct curl_slist *headers = curl_slist_append(NULL, "Content-Type: application/json");
    SCOPED_JSON json_object *key =
        request->caller <= RIVAL
            ? new_text("X-API-KEY: %s", api_key_of(verify, request->caller))
            : new_text("X-API-KEY: e2b_%s", token_make().text + strlen(TOKEN_PREFIX));

    if (request->caller != NO_KEY)
        headers = curl_slist_append(headers, json_text(key));
    SCOPED_FREE char *lines = text_copy(request->header);
    for (char *rest = lines, *line; (line = strsep(&rest, "\n")) && *line;)
        headers = curl_slist_append(headers, line);
    return headers;
}

static json_object *make_url(const struct fixture *server, const struct api_request *request)
{
    const char *mark = strstr(request->path, "{id}");
    const size_t before = mark ? (size_t)(mark - request->path) : strlen(request->path);

    return new_text("http://%s%.*s%s%s", text_at(server->answers, "address"), (int)before,
                    request->path, mark ? request->id : "", mark ? mark + strlen("{id}") : "");
}

int api_call(struct verify_run *verify, const struct api_request *request, struct api_reply *reply,
             struct error *err)
{
    const struct fixture *server = fixture_obtain(verify, &verify->server, start_server, err);

    api_reply_free(reply);
    if (!server)
        return -1;
    CURL *curl = curl_easy_init();
    memory_require(curl);
    SCOPED_JSON json_object *url = make_url(server, request);
    struct curl_slist *headers = make_headers(verify, request);
    curl_easy_setopt(curl, CURLOPT_URL, json_text(url));
    curl_easy_setopt(curl, CURLOPT_PROXY, "");
    curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, request->method);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
    if (!strcmp(request->method, "POST"))
        curl_easy_setopt(curl, CURLOPT_POSTFIELDS,
                         request->body ? json_format(request->body, false, NULL) : "{}");
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, TIMEOUT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, keep_reply);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, &reply->text);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, check_interrupt);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, verify);
    const CURLcode code = curl_easy_perform(curl);
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &reply->status);
    curl_easy_cleanup(curl);
    curl_slist_free_all(headers);
    if (code != CURLE_OK)
        return fail(err, ERROR_HOST_ERROR, "the server did not answer: %s",
                    curl_easy_strerror(code));
    reply->body = json_parse_object(reply->text.data, reply->text.size, err);
    buffer_append(&verify->transcript, reply->text.data, reply->text.size);
    return 0;
}

static const char *const callers[] = {
    [OWNER] = "the owner",     [OTHER_CLIENT] = "the other key", [HOLDER] = "the owner",
    [RIVAL] = "the other key", [FORGED_KEY] = "a forged key",    [NO_KEY] = "no key"};

bool api_reply_lists(const struct api_reply *reply, const char *id)
{
    return reply->text.data && strstr(reply->text.data, id);
}

int observe_steps(struct verify_run *verify, const struct api_step *steps, size_t count,
                  const char *id, struct error *err)
{
    SCOPED_REPLY struct api_reply reply = {0};

    for (const struct api_step *step = steps; step < steps + count; step++) {
        struct api_request request = step->request;
        request.id = id;
        if (api_call(verify, &request, &reply, err) < 0)
            return -1;
        const bool listed = api_reply_lists(&reply, id);
        observe(verify,
                step->status ? reply.status == step->status
                             : reply.status == 200 &&
                                   listed == (request.caller == OWNER || request.caller == HOLDER),
                "%s, %s %s: %ld%s", callers[request.caller], request.method, request.path,
                reply.status,
                step->status ? ""
                : listed     ? ", with it"
                             : ", without it");
    }
    return 0;
}

int api_require(struct verify_run *verify, const struct api_request *request, long status,
                struct api_reply *reply, struct error *err)
{
    if (api_call(verify, request, reply, err) < 0)
        return -1;
    if (reply->status == status)
        return 0;
    return fail(err, ERROR_NO_ANSWER, "%s's %s %s got %ld: %s%s", callers[request->caller],
                request->method, request->path, reply->status,
                text_at(reply->body, "error.message"), text_at(reply->body, "message"));
}
