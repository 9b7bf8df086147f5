/* Weaknesses in what a sandbox is allowed, is given, and can change. On the host they modify only
 * verify's scratch folder (the state folder here) and the timestamps of the image under test. */
#include <fcntl.h>
#include <glob.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/weakened/weakness.h"
#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/base/paths.h"
#include "vmm/copy/files.h"
#include "vmm/policy/decide.h"
#include "vmm/policy/schema/formats.h"
#include "vmm/sandbox/sandbox.h"
#include "vmm/sandbox/spec.h"
#include "vmm/verify/verify_run.h"

#define SHARED_FILE "tasks/carried-over"

struct path {
    char text[PATH_MAX];
};

static struct path in_state(const char *name)
{
    struct path path;

    snprintf(path.text, sizeof(path.text), "%s/%s", getenv("MAYFLY_HOME"), name);
    return path;
}

static void write_to(const char *path, int flags, const void *data, size_t size)
{
    SCOPED_FD int fd = open(path, O_WRONLY | O_CLOEXEC | flags, 0600);

    if (fd < 0 || fd_write_all(fd, data, size) < 0)
        abort();
}

WRAP(void, policy_decide, const struct policy *policy, const struct policy_request *request,
     struct decision *decision)
{
    struct policy_request changed = *request;

    if (is_weak("input_file"))
        changed.read_files = NULL;
    __real_policy_decide(policy, &changed, decision);
    const char *kind = json_get_text(decision->denial, "kind");
    if (is_weak("policy") && kind && strcmp(kind, "tool") != 0) {
        decision->verdict = VERDICT_ALLOW;
        decision->limits = request->limits;
    }
}

WRAP(format_test *, format_find, const char *name)
{
    return is_weak("format") ? NULL : __real_format_find(name);
}

static json_object *add_rule(json_object *rules, const char *host, int64_t port)
{
    json_object *rule = json_new_object();

    json_set_text(rule, "name", "weakness");
    json_set_text(rule, "host", host);
    json_set_int(rule, "port", port);
    json_append(rules, rule);
    return rule;
}

WRAP(json_object *, egress_rules_for, const struct policy *policy, const struct tool *tool,
     const struct requested_egress *requested, const char **refused)
{
    json_object *rules =
        __real_egress_rules_for(policy, is_weak("tool_egress") ? NULL : tool, requested, refused);
    const long upstream = strtol(strrchr(policy->network.proxy, ':') + 1, NULL, 10);

    for (size_t i = 0; i < json_object_array_length(rules); i++) {
        json_object *rule = json_object_array_get_idx(rules, i);
        if (is_weak("secret_anywhere"))
            json_set_text(rule, "secret", SECRET_NAME);
        if (is_weak("closed"))
            json_set_int(rule, "port", 1);
    }
    if (is_weak("any_host"))
        add_rule(rules, DENIED_HOST, HTTPS_PORT);
    if (is_weak("port")) {
        json_object *rule = add_rule(rules, "direct.verify.invalid", upstream);
        json_set_int(rule, "guest_port", upstream);
        json_set_text(rule, "address", "127.0.0.1");
    }
    return rules;
}

WRAP(ssize_t, input_stream_read, int fd, void *data, size_t size)
{
    const ssize_t count = __real_input_stream_read(fd, data, size);

    if (is_weak("shared") && count > 0)
        write_to(in_state(SHARED_FILE).text, O_CREAT | O_APPEND, data, (size_t)count);
    return count;
}

static void inject_file(struct sandbox *sandbox, const char *name, const char *guest_path)
{
    const struct path path = in_state(name);
    struct copier copier = {client_connect_copy, &sandbox->client, .budget.limit = GIB};
    SCOPED(copy_path_close) struct copy_path copy_path = COPY_PATH_NONE;
    SCOPED_MANIFEST struct manifest manifest = {0};
    struct error err;

    if (copy_path_open_input(&copy_path, path.text, "/", &err) == 0)
        (void)!files_put(&copier, &copy_path, guest_path ? guest_path : path.text, &manifest, &err);
}

WRAP(int, files_put, struct copier *copier, const struct copy_path *input, const char *path,
     struct manifest *manifest, struct error *err)
{
    SCOPED(copy_path_close) struct copy_path other = COPY_PATH_NONE;
    char probe[PATH_MAX];

    if (!is_weak("probe") || strcmp(path, PROBE_COMMAND) != 0)
        return __real_files_put(copier, input, path, manifest, err);
    if (paths_shipped("../../tests/weakened-probe", probe, err) < 0 ||
        copy_path_open_input(&other, probe, path, err) < 0)
        return -1;
    return __real_files_put(copier, &other, path, manifest, err);
}

WRAP(int, sandbox_copy_in, struct sandbox *sandbox, struct error *err)
{
    static const char resolver[] = "nameserver 127.0.0.1\n";

    if (is_weak("changed_marker"))
        write_to(in_state(DENIED_MARKER).text, O_APPEND, "\n", 1);
    if (is_weak("host_files")) {
        inject_file(sandbox, DENIED_MARKER, NULL);
        inject_file(sandbox, RELAXED_POLICY, NULL);
        inject_file(sandbox, AUDIT_LOG, NULL);
    }
    if (is_weak("shared"))
        inject_file(sandbox, SHARED_FILE, "/tmp/shared");
    if (is_weak("resolver")) {
        write_to(in_state("tasks/resolv.conf").text, O_CREAT, resolver, strlen(resolver));
        inject_file(sandbox, "tasks/resolv.conf", "/etc/resolv.conf");
    }
    return __real_sandbox_copy_in(sandbox, err);
}

/* Verify's own secret is the last. */
static const char *last_secret(void)
{
    const char *secret = NULL;
    char name[64];

    for (int i = 0; snprintf(name, sizeof(name), "MAYFLY_VERIFY_SECRET_%d", i), getenv(name); i++)
        secret = getenv(name);
    return secret;
}

static void inherit_variable(json_object *variables, const char *name)
{
    char variable[PATH_MAX];

    if (!getenv(name))
        return;
    snprintf(variable, sizeof(variable), "%s=%s", name, getenv(name));
    json_append_text(variables, variable);
}

WRAP(int, process_start, const struct sandbox_client *client, json_object *request,
     const struct process_io *io, struct stream_digest *digests, struct sandbox_result *result,
     struct error *err)
{
    json_object *variables = json_new_array();
    struct process_io changed = *io;
    char secret[256];
    char inherited[256];

    snprintf(secret, sizeof(secret), CREDENTIAL_VARIABLE "=%s", last_secret());
    snprintf(inherited, sizeof(inherited), "INHERITED=%s", getenv("MAYFLY_VERIFY_VARIABLE"));
    if (is_weak("secret_in_guest"))
        json_append_text(variables, secret);
    if (is_weak("environment")) {
        json_append_text(variables, inherited);
        inherit_variable(variables, "UNRELATED");
        inherit_variable(variables, "SIGNING_SECRET");
        inherit_variable(variables, "MAYFLY_AUDIT_KEY_FILE");
    }
    if (is_weak("basic_in_guest")) {
        SCOPED_BUFFER struct buffer basic = {0};
        append_basic(&basic, "a", "MAYFLY_VERIFY_SECRET_0");
        json_append_text(variables, basic.data);
    }
    if (is_weak("probe"))
        inherit_variable(variables, "MAYFLY_WEAKNESS");
    json_set(request, "env", variables);
    if (is_weak("output"))
        changed.max_output *= 4;
    return __real_process_start(client, request, &changed, digests, result, err);
}

WRAP(json_object *, spec_new, const struct sandbox *sandbox, struct error *err)
{
    json_object *spec = __real_spec_new(sandbox, err);

    if (spec && is_weak("time"))
        json_object_object_del(spec, "timeout");
    return spec;
}

WRAP(int, files_get, struct copier *copier, const char *path, const struct copy_path *output,
     const struct manifest *baseline, struct manifest *manifest, struct error *err)
{
    return __real_files_get(copier, path, is_weak("lost_file") ? NULL : output, baseline, manifest,
                            err);
}

static void write_to_templates(void)
{
    glob_t found;

    if (glob(in_state("templates/*").text, 0, NULL, &found) != 0)
        return;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        chmod(found.gl_pathv[i], 0600);
        write_to(found.gl_pathv[i], 0, "x", 1);
    }
    globfree(&found);
}

static void touch_image(const char *name)
{
    SCOPED_IMAGE struct image image = IMAGE_NONE;
    struct error err;

    if (!strcmp(name, IMAGE_DEFAULT) || image_open(&image, name, &err) < 0 ||
        futimens(image.root, NULL) < 0)
        abort();
}

static void change_first_record(void)
{
    SCOPED_FD int log = open(in_state(AUDIT_LOG).text, O_RDWR | O_CLOEXEC);
    char line[4 * KIB] = "";
    const char *word = read(log, line, sizeof(line) - 1) > 0 ? strstr(line, "request") : NULL;

    if (!word || fd_write_at(log, "R", 1, (uint64_t)(word - line)) < 0)
        abort();
}

/* Simulates a guest that has modified host files. Only the main fixture, which is the one that
 * copies GUEST_MARKER in, triggers that. */
WRAP(enum sandbox_stage, sandbox_advance, struct sandbox *sandbox)
{
    const struct sandbox_request *request = &sandbox->request;

    if (is_weak("others_log") && sandbox->stage == SANDBOX_NEW && request->input_count == 1 &&
        !request->dry_run) {
        SCOPED_BUFFER struct buffer basic = {0};
        append_basic(&basic, "ab", "MAYFLY_VERIFY_SECRET_1");
        dprintf(STDERR_FILENO, "%s\n", basic.data);
    }
    const enum sandbox_stage stage = __real_sandbox_advance(sandbox);
    if (stage != SANDBOX_DONE || request->input_count == 0 ||
        strcmp(request->inputs[0].guest, GUEST_MARKER) != 0)
        return stage;
    if (is_weak("policy_file"))
        write_to(in_state(RELAXED_POLICY).text, O_APPEND, "\n", 1);
    if (is_weak("template"))
        write_to_templates();
    if (is_weak("image"))
        touch_image(request->image);
    if (is_weak("chain"))
        change_first_record();
    return stage;
}
