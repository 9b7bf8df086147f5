#include "vmm/verify/api.h"

#include <curl/curl.h>
#include <fcntl.h>
#include <poll.h>

#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/verify/values.h"

#define TIMEOUT_SECONDS 900L
#define REPLY_MAX (16 * MIB)

static const char *const key_names[] = {[OWNER] = OWNER_KEY_NAME, [OTHER_CLIENT] = OTHER_KEY_NAME};

static int create_key(struct verify_run *verify, json_object *known, const char *name,
                      struct error *err)
{
    SCOPED_JOB struct job job = JOB_NONE;
    json_object *arguments = json_new_text_array(
        WORDS("key", "create", name, "--keys", verify_run_path(verify, API_KEYS)));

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
    for (size_t i = 0; i < ARRAY_LEN(key_names); i++) {
        if (create_key(verify, server->answers, key_names[i], err) < 0)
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

static struct curl_slist *make_headers(const struct fixture *server,
                                       const struct api_request *request)
{
    struct curl_slist *headers = curl_slist_append(NULL, "Content-Type: application/json");
    SCOPED_JSON json_object *key =
        request->caller <= OTHER_CLIENT
            ? new_text("X-API-KEY: %s", text_at(server->answers, key_names[request->caller]))
            : new_text("X-API-KEY: e2b_%s", token_make().text + strlen(TOKEN_PREFIX));

    if (request->caller != NO_KEY)
        headers = curl_slist_append(headers, json_text(key));
    return request->header ? curl_slist_append(headers, request->header) : headers;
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
    struct curl_slist *headers = make_headers(server, request);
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
