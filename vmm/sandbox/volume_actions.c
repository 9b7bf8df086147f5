#include "vmm/sandbox/volume_actions.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/random.h"
#include "vmm/protocol/guest_text.h"
#include "vmm/sandbox/audit_context.h"
#include "vmm/sandbox/spec.h"

#define DEFAULT_SIZE (10 * GIB)
#define TOKEN_DIGITS 64
#define STATUS_NOT_EMPTY 3
#define QUOTE_MAX 400

#define TAR_OPTIONS "--numeric-owner --xattrs --xattrs-include='*'"

/* $1 is an option for tar. */
static const char export_script[] =
    "exec tar -cf - $1 -C /volume --format=pax --sparse --sort=name " TAR_OPTIONS
    " --anchored --exclude=./.mayfly-import .";

/* The archive is unpacked beside the volume's files, so a bad one loses nothing. With a $1, they
 * are then replaced. tar accepts an archive that stops between two files, so its listing must show
 * that it met the end marker. */
static const char import_script[] =
    "set -e -o pipefail; cd /volume; new=.mayfly-import; rm -rf $new\n"
    "[ -n \"$1\" ] || [ -z \"$(ls -A)\" ] || exit 3\n"
    "trap 'rm -rf /volume/$new' EXIT\n"
    "mkdir $new; chown --reference=. $new; chmod --reference=. $new\n"
    "through() { python3 -c \"import sys, shutil, $1\n"
    "shutil.copyfileobj($1.open(sys.stdin.buffer), sys.stdout.buffer)\"; }\n"
    "dd bs=1 count=6 of=/tmp/start status=none\n"
    "case $(od -An -tx1 /tmp/start | tr -d ' ') in\n"
    "  '') echo 'the archive has no bytes' >&2; exit 1;;\n"
    "  28b52ffd* | 504b0304*) echo 'it must be tar, plain or with gzip, xz or bzip2' >&2; exit "
    "1;;\n"
    "  1f8b*) decode=gunzip;;\n"
    "  fd377a585a00) decode='through lzma';;\n"
    "  425a683?3141) decode='through bz2';;\n"
    "  *) decode=cat;;\n"
    "esac\n"
    "cat /tmp/start - | $decode | { tar -xpvRf - -C $new " TAR_OPTIONS " && cat >/dev/null; } |\n"
    "  tail -n 1 >/tmp/last\n"
    "grep -q 'Block of NULs' /tmp/last || { echo 'the archive was cut short' >&2; exit 1; }\n"
    "find . -mindepth 1 -maxdepth 1 ! -name $new -exec rm -rf {} +\n"
    "find $new -mindepth 1 -maxdepth 1 -exec mv -t . {} +\n"
    "chown --reference=$new .; chmod --reference=$new .\n";

int volume_decide(const struct policy *policy, const char *name, bool writes, struct error *err)
{
    SCOPED_DECISION struct decision decision = {.grants = json_new_array()};

    if (!policy || volume_rules_decide(policy, name, writes, &decision))
        return 0;
    return fail(err, ERROR_DENIED, "denied: %s", decision.reason.message);
}

static json_object *describe_action(const struct sandbox_request *caller, const char *action,
                                    const char *name)
{
    json_object *details = json_new_object();

    json_set_text(details, "action", action);
    json_set_text(details, "name", name);
    json_set_text(details, "owner", caller->volume_owner);
    return details;
}

/* Takes `details`. With a `status` below 0, records the refusal in `err`, and fails with that. */
static int record(const struct sandbox_request *caller, const char *id, json_object *details,
                  int status, struct error *err)
{
    SCOPED(audit_context_close) struct audit_context audit = AUDIT_CONTEXT_NONE;
    SCOPED_JSON json_object *taken = details;

    json_set_text(details, "error", status < 0 ? error_code_name(err->code) : NULL);
    if (audit_context_join(&audit, caller, id, err) < 0 ||
        audit_context_write(&audit, "volume", TAKE(taken), err) < 0 ||
        audit_sync(&audit.log, err) < 0)
        return -1;
    return status;
}

int volume_admit(const struct sandbox_request *caller, const struct volume *volume,
                 const char *action, const char *path, bool writes, struct error *err)
{
    json_object *details = describe_action(caller, action, volume->name);

    if (path)
        json_set_path(details, "path", path, "");
    return record(caller, volume->id, details,
                  volume_decide(caller->policy, volume->name, writes, err), err);
}

int volume_refuse(const struct sandbox_request *caller, const char *action, const char *name,
                  const char *path, struct error *err)
{
    json_object *details = describe_action(caller, action, name);

    json_set_path(details, "path", path, "");
    return record(caller, name, details, -1, err);
}

/* The quota counts sizes, not what is used, so that a volume never meets it half-way. */
static int check_room(const struct sandbox_request *caller, const char *name, uint64_t size,
                      struct error *err)
{
    SCOPED_JSON json_object *list = volume_list(caller->volume_owner, false, false, err);
    const struct policy *policy = caller->policy;
    uint64_t total = size;

    if (!list)
        return -1;
    for (size_t i = 0; i < json_length(list); i++) {
        json_object *other = json_object_array_get_idx(list, i);

        if (!strcmp(json_get_text(other, "name"), name))
            return fail(err, ERROR_EXISTS, "there is a volume named '%s' already", name);
        total += (uint64_t)(spec_number(other, "size") ?: spec_number(other, "used"));
    }
    if (policy && json_length(list) >= policy->volumes.max)
        return fail(err, ERROR_QUOTA_EXCEEDED,
                    "there are as many volumes as the policy's volumes.max of %" PRIu64 " allows",
                    policy->volumes.max);
    if (policy && total > policy->volumes.max_size)
        return fail(err, ERROR_QUOTA_EXCEEDED,
                    "the volumes' sizes would come to %s, over the policy's volumes.max_size of %s",
                    units_format_size(total).text,
                    units_format_size(policy->volumes.max_size).text);
    return 0;
}

/* Under a policy, as many as it allows fit in its quota. */
static uint64_t default_size(const struct policy *policy)
{
    if (!policy || !policy->volumes.max)
        return DEFAULT_SIZE;
    const uint64_t share = policy->volumes.max_size / policy->volumes.max / MIB * MIB;
    return MIN(DEFAULT_SIZE, MAX(share, VOLUME_SIZE_MIN));
}

int volume_create(const struct sandbox_request *caller, const char *id, const char *name,
                  uint64_t size, struct error *err)
{
    char token[TOKEN_DIGITS + 1];

    size = size ? size : default_size(caller->policy);
    if (size < VOLUME_SIZE_MIN || size > VOLUME_SIZE_MAX)
        return fail(err, ERROR_BAD_USAGE, "a volume's size must be from %s to %s",
                    units_format_size(VOLUME_SIZE_MIN).text,
                    units_format_size(VOLUME_SIZE_MAX).text);
    size = roundup(size, MIB);
    SCOPED_FD int lock =
        volume_check_name(name, err) < 0 ? -1 : volume_lock_owner(caller->volume_owner, err);
    if (lock < 0)
        return -1;
    json_object *details = describe_action(caller, "create", name);
    json_set_int(details, "size", (int64_t)size);
    const int status = volume_decide(caller->policy, name, true, err) < 0
                           ? -1
                           : check_room(caller, name, size, err);
    if (record(caller, id, details, status, err) < 0)
        return -1;

    SCOPED_JSON json_object *about = json_new_object();
    random_hex(token, TOKEN_DIGITS);
    json_set_text(about, "id", id);
    json_set_text(about, "name", name);
    json_set_text(about, "key", caller->key_name);
    json_set_text(about, "key_id", caller->volume_owner);
    json_set_int(about, "size", (int64_t)size);
    json_set_int(about, "created", calendar_now());
    json_set_text(about, "token", token);
    return volume_store_add(about, err);
}

int volume_remove(const struct sandbox_request *caller, const char *name, struct error *err)
{
    SCOPED_FD int lock = volume_lock_owner(caller->volume_owner, err);
    SCOPED_VOLUME struct volume volume = VOLUME_NONE;

    if (lock < 0 || (volume_open(&volume, caller->volume_owner, name, err) < 0 &&
                     err->code != ERROR_NOT_SUPPORTED))
        return -1;
    const int status = volume_decide(caller->policy, name, true, err) < 0
                           ? -1
                           : volume_store_check_unused(caller->volume_owner, name, err);
    if (record(caller, volume.id ?: name, describe_action(caller, "remove", name), status, err) < 0)
        return -1;
    return volume_store_delete(caller->volume_owner, name, err);
}

void volume_helper_prepare(struct volume_helper *helper, struct sandbox_request *request,
                           const struct volume *volume, enum volume_job job)
{
    static const char *const scripts[][2] = {
        [VOLUME_EXPORT] = {export_script, ""},
        [VOLUME_EXPORT_GZIP] = {export_script, "-z"},
        [VOLUME_IMPORT] = {import_script, ""},
        [VOLUME_REPLACE] = {import_script, "replace"},
    };

    *helper = (struct volume_helper){.mounts = {helper->mount}, .command = {"true"}};
    if (job < ARRAY_LEN(scripts))
        memcpy(helper->command,
               (const char *[]){"bash", "-c", scripts[job][0], "volume", scripts[job][1], NULL},
               sizeof(helper->command));
    snprintf(helper->mount, sizeof(helper->mount), "%s:/volume%s", volume->name,
             volume_job_writes(job) ? "" : ":ro");
    request->volumes = helper->mounts;
    request->volume_owner = volume->key_id;
    request->is_volume_helper = true;
    request->command = helper->command;
    request->image = IMAGE_DEFAULT;
    request->user = "0";
    request->requested_egress.none = true;
    request->timeout = request->policy ? 0 : VOLUME_HELPER_TIMEOUT;
}

int volume_helper_check(const struct sandbox_result *result, struct error *err)
{
    const struct buffer *said = &result->process.outputs[1].bytes;
    SCOPED_FREE char *text = text_copy_n(said->size ? said->data : "", MIN(said->size, QUOTE_MAX));

    *err = result->error;
    if (result->status == STATUS_DENIED)
        err->code = ERROR_DENIED;
    if (sandbox_result_is_ok(result) || sandbox_result_has_error(result))
        return sandbox_result_is_ok(result) ? 0 : -1;
    if (result->status != STATUS_EXITED)
        return fail(err, ERROR_GUEST_ERROR, "its helper ended as %s",
                    sandbox_status_name(result->status));
    if (result->process.exit_code == STATUS_NOT_EMPTY)
        return fail(err, ERROR_CONFLICT,
                    "the volume is not empty: to replace what it holds, ask to overwrite it");
    if (strstr(text, "No space left") || strstr(text, "Wrote only"))
        return fail(err, ERROR_TOO_LARGE, "the archive does not fit in the volume");
    for (char *end; (end = strchr(text, '\n'));)
        *end = end[1] ? ' ' : '\0';
    return fail(err, ERROR_BAD_REQUEST, "%s", text);
}
