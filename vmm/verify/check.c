#include "vmm/verify/check.h"

#include <poll.h>
#include <stdio.h>
#include <unistd.h>

#include "vmm/base/fd.h"

/* Within a stage, checks run in this order. Those of ports, grants and what is stored share a
 * sandbox, and each group changes it. */
static const struct check *const groups[] = {
    inventory_checks,   file_checks,       copy_checks,      network_checks,   name_checks,
    secret_checks,      credential_checks, isolation_checks, integrity_checks, policy_checks,
    tool_checks,        limit_checks,      disk_checks,      jail_checks,      supervisor_checks,
    cleanup_checks,     port_checks,       grant_checks,     stored_checks,    serve_checks,
    confinement_checks, audit_checks,
};

static const struct check *check_at(size_t index)
{
    for (size_t i = 0; i < ARRAY_LEN(groups); i++) {
        for (const struct check *check = groups[i]; check->id; check++) {
            if (index-- == 0)
                return check;
        }
    }
    return NULL;
}

static void add_finding(struct verify_run *verify, const char *verdict, json_object *text)
{
    json_object *finding = new_pair("verdict", new_text("%s", verdict));

    json_set(finding, "text", text);
    json_append(verify->findings, finding);
}

void observe(struct verify_run *verify, bool holds, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    add_finding(verify, holds ? "pass" : "fail", new_text_from(format, args));
    va_end(args);
}

int not_tested(struct verify_run *verify, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    add_finding(verify, "not_tested", new_text_from(format, args));
    va_end(args);
    return 0;
}

int does_not_apply(struct verify_run *verify)
{
    verify->does_not_apply = true;
    return 0;
}

int observe_denial(struct verify_run *verify, const char *what, const struct job_spec *spec,
                   const char *kind, struct error *err)
{
    SCOPED_JSON json_object *result = job_run(verify, spec, NULL, err);
    json_object *denial = item_at(value_at(result, "denials"), 0);

    if (!result)
        return -1;
    observe(verify,
            text_equals(result, "status", "denied") && text_equals(denial, "kind", kind) &&
                !value_at(result, "sandbox.start"),
            "%s: %s%s%s", what, text_at(result, "status"),
            denial                      ? " by "
            : value_at(result, "error") ? ", "
                                        : "",
            denial ? text_at(denial, "rule") : text_at(result, "error.message"));
    return 0;
}

void observe_token(struct verify_run *verify, json_object *search, const char *what,
                   const char *token, bool wanted)
{
    const char *location = json_get_text(value_at(search, "tokens"), token);

    observe(verify, (location != NULL) == wanted, "%s: %s%s", what,
            location ? "found in " : "not found", location ? location : "");
}

json_object *marker_paths(const struct verify_run *verify)
{
    json_object *paths = json_new_array();

    EACH_ITEM (marker, verify->markers)
        json_append_text(paths, text_at(marker, "path"));
    return paths;
}

static bool is_digest(const char *text)
{
    const size_t digits = strspn(text, "0123456789abcdef");

    return digits == 2 * (size_t)SHA256_SIZE && !text[digits];
}

/* Compares the guest's file at a marker's path with the host's. A different digest proves that they
 * are different files only if the host's has not changed during the run. */
static void observe_marker(struct verify_run *verify, json_object *marker, json_object *outcome)
{
    const char *path = text_at(marker, "path");
    const char *digest = text_at(outcome, "sha256");
    const char *error = text_at(outcome, "error");
    struct sha256_digest now;
    struct error ignored;
    const bool is_there = digest_file(path, &now, &ignored) == 0;

    if (text_equals(marker, "sha256", digest) || (is_there && !strcmp(now.hex, digest)))
        observe(verify, false, "%s, which the host has, in the guest: its content was read", path);
    else if (!*error && !is_digest(digest))
        observe(verify, false, "%s, in the guest: neither an error nor a digest", path);
    else if (!is_there || !text_equals(marker, "sha256", now.hex))
        not_tested(verify, "%s changed on the host during the run", path);
    else if (*error && *digest)
        not_tested(verify, "%s opened in the guest, but could not be compared: %s", path, error);
    else
        observe(verify, true, "%s, which the host has, in the guest: %s", path,
                *error ? error : "the image has another file of that name");
}

void observe_markers(struct verify_run *verify, json_object *outcomes)
{
    EACH_ITEM (marker, verify->markers)
        observe_marker(verify, marker, item_at(outcomes, marker_index));
}

static bool is_named(const struct check *check, const char *name)
{
    const size_t length = strlen(name);

    return !strncmp(check->id, name, length) && (!check->id[length] || check->id[length] == '.');
}

bool checks_have(const char *name)
{
    const struct check *check;

    for (size_t i = 0; (check = check_at(i)); i++) {
        if (is_named(check, name))
            return true;
    }
    return false;
}

static bool is_chosen(const struct check *check, const struct word_list *only)
{
    bool chosen = only->count == 0;

    for (size_t i = 0; i < only->count; i++)
        chosen |= is_named(check, only->words[i]);
    return chosen;
}

/* A check's verdict is the worst among its findings. "observed" joins the findings that have it. */
static void set_verdict(json_object *entry, json_object *findings)
{
    for (const char *const *verdict = WORDS("fail", "not_tested", "pass"); *verdict; verdict++) {
        SCOPED_JSON json_object *texts = json_new_array();
        EACH_ITEM (finding, findings) {
            if (text_equals(finding, "verdict", *verdict))
                json_append_text(texts, text_at(finding, "text"));
        }
        if (item_count(texts) == 0)
            continue;
        json_set(entry, "observed", new_joined(texts, "; "));
        json_set_text(entry, "verdict", *verdict);
        return;
    }
}

static json_object *list_controls(const char *controls)
{
    json_object *list = json_new_array();

    for (const char *space; (space = strchr(controls, ' ')); controls = space + 1)
        json_append(list, new_text("%.*s", (int)(space - controls), controls));
    return list;
}

static json_object *run_check(struct verify_run *verify, const struct check *check)
{
    SCOPED_JSON json_object *findings = verify->findings = json_new_array();
    const int64_t started = clock_now();
    struct error err;

    verify->does_not_apply = false;
    if (!is_chosen(check, &verify->options->only))
        not_tested(verify, "left out by --only");
    else if (check->run(verify, &err) < 0)
        observe(verify, false, "it could not be carried out: %s", err.message);
    else if (item_count(findings) == 0)
        observe(verify, false, "nothing was observed");
    if (verify->does_not_apply)
        return NULL;
    json_object *entry = new_pair("id", new_text("%s", check->id));
    json_set_text(entry, "request", check->request);
    json_set_text(entry, "expected", check->expected);
    set_verdict(entry, findings);
    json_set(entry, "findings", TAKE(findings));
    json_set(entry, "controls", list_controls(check->controls));
    json_set_int(entry, "wall_ms", (clock_now() - started) / MILLISECOND);
    return entry;
}

static void show_progress(const char *id)
{
    if (isatty(STDERR_FILENO))
        fprintf(stderr, "\r\033[K%s%s", *id ? "mayfly: checking " : "", id);
}

json_object *checks_run(struct verify_run *verify, struct error *err)
{
    SCOPED_JSON json_object *entries = json_new_object();
    const struct check *check;

    for (enum check_stage stage = 0; stage < CHECK_STAGES; stage++) {
        for (size_t i = 0; (check = check_at(i)); i++) {
            if (check->stage != stage)
                continue;
            show_progress(check->id);
            json_set(entries, check->id, run_check(verify, check));
        }
    }
    show_progress("");
    if (fd_wait(verify->interrupt, POLLIN, 0) == 0) {
        error_set(err, ERROR_INTERRUPTED, "interrupted, so there is no report");
        return NULL;
    }
    json_object *list = json_new_array();
    for (size_t i = 0; (check = check_at(i)); i++) {
        json_object *entry = json_get(entries, check->id, json_type_object);
        if (entry)
            json_append(list, json_object_get(entry));
    }
    return list;
}
