#include "vmm/verify/report.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "vmm/base/calendar.h"
#include "vmm/base/json_list.h"
#include "vmm/base/paths.h"
#include "vmm/base/version.h"
#include "vmm/engine/arch.h"
#include "vmm/engine/libvirt/launch.h"
#include "vmm/verify/controls.h"
#include "vmm/verify/values.h"

static const char *const beyond_scope[] = {
    "Flaws in KVM, the host's kernel, the monitor or QEMU: verify uses no escape technique.",
    "Side channels, and whether freed memory and disk blocks are overwritten.",
    "The real upstreams, their certificates and addresses, and the real secrets' sources.",
    "TLS inside the guest: the probe hands its requests to the broker in plain HTTP.",
    "Whether stored volumes and snapshots survive a crash, and ports that -p publishes.",
    "Other engines and images than those named here, and how tools use their grants.",
    "A model's own prompt and memory, and anyone with a shell as the operator.",
    NULL,
};

static void add_digest(json_object *subject, const char *name, const char *path)
{
    struct sha256_digest digest;
    struct error err;

    json_set(subject, name,
             digest_file(path, &digest, &err) < 0 ? new_text("%s", err.message)
                                                  : new_text("sha256:%s", digest.hex));
}

static void add_programs(json_object *subject, const struct verify_run *verify)
{
    char path[PATH_MAX];
    struct error ignored;

    add_digest(subject, "mayfly", verify->program);
    for (const char *const *name =
             WORDS("mayfly-supervisor", "mayfly-monitor", "mayfly-broker", "mayfly-gateway",
                   "mayfly-serve", "mayfly-verify", "verify-probe", "vmlinux", "initramfs");
         *name; name++) {
        if (paths_shipped(*name, path, &ignored) == 0)
            add_digest(subject, *name, path);
    }
    if (!strcmp(verify->engine, "qemu") && paths_find_program(arch_qemu.program, path) == 0)
        add_digest(subject, "qemu", path);
    if (!strcmp(verify->engine, "libvirt") && paths_shipped(LIBVIRT_HELPER, path, &ignored) == 0)
        add_digest(subject, LIBVIRT_HELPER, path);
}

/* Adds libvirt's driver, accelerator and confinement, from the first "start" record with them. */
static void add_domain(json_object *subject, struct verify_run *verify)
{
    struct error ignored;
    SCOPED_JSON json_object *records = verify_run_read_audit(verify, &ignored);

    EACH_ITEM (record, records) {
        if (!text_equals(record, "event", "start") || !value_at(record, "driver"))
            continue;
        json_set_text(subject, "libvirt_driver", text_at(record, "driver"));
        json_set_text(subject, "accelerator", text_at(record, "accelerator"));
        json_set(subject, "confinement", new_joined(value_at(record, "confinement"), ", "));
        return;
    }
}

static json_object *describe_subject(struct verify_run *verify)
{
    const struct policy *policy = verify->policy;
    json_object *subject = new_pair("mayfly_version", new_text(MAYFLY_VERSION));
    struct utsname host = {0};

    uname(&host);
    json_set_text(subject, "engine", verify->engine);
    add_domain(subject, verify);
    json_set(subject, "host", new_text("%s", host.nodename));
    json_set(subject, "host_kernel",
             new_text("%s %s %s", host.sysname, host.release, host.machine));
    json_set(subject, "host_uid", new_text("%u", geteuid()));
    json_set(subject, "guest_kernel",
             json_object_get(value_at(verify->tool.answers, "inventory.identity.kernel")));
    json_set(subject, "policy", policy->path ? new_text("%s", policy->path) : NULL);
    json_set(subject, "policy_digest",
             policy->path ? new_text("sha256:%s", policy->hash.hex) : NULL);
    json_set(subject, "image", new_text("%s", verify->image_name));
    json_set_text(subject, "image_digest", verify->image.digest);
    add_programs(subject, verify);
    return subject;
}

/* Flattens the inventory to strings, so that reports are easy to compare and to display. */
static json_object *describe_inventory(json_object *found)
{
    json_object *inventory = json_new_object();
    json_object *identity = json_get(found, "identity", json_type_object);
    SCOPED_JSON json_object *mounts = json_new_array();

    if (!identity)
        return inventory;
    json_object_object_foreach (identity, key, value) {
        json_set(inventory, key, new_text("%s", value ? json_object_get_string(value) : ""));
    }
    EACH_ITEM (mount, value_at(found, "mounts"))
        json_append(mounts, new_text("%s (%s)", text_at(mount, "path"), text_at(mount, "type")));
    json_set(inventory, "mounts", new_joined(mounts, ", "));
    for (const char *const *name = WORDS("writable", "environment", "devices", "interfaces"); *name;
         name++)
        json_set(inventory, *name, new_joined(value_at(found, *name), ", "));
    return inventory;
}

static json_object *summarise(json_object *checks)
{
    json_object *summary = json_new_object();

    for (const char *const *verdict = WORDS("pass", "fail", "not_tested"); *verdict; verdict++) {
        int64_t count = 0;
        EACH_ITEM (check, checks)
            count += text_equals(check, "verdict", *verdict);
        json_set_int(summary, *verdict, count);
    }
    return summary;
}

/* Redacts the values of --input: they are the operator's data, and the report may be shared. */
static json_object *describe_commands(json_object *commands)
{
    EACH_ITEM (command, commands) {
        json_object *arguments = value_at(command, "arguments");
        for (size_t i = 0; i < item_count(arguments); i++) {
            const char *word = text_at(item_at(arguments, i), "");
            const bool is_input = i > 0 && text_equals(item_at(arguments, i - 1), "", "--input");
            json_object_array_put_idx(
                arguments, i, new_text("%s", is_input && *word != '@' ? "(withheld)" : word));
        }
    }
    return json_object_get(commands);
}

/* Drops the hashes, which would let a reader guess the content of a short private file. */
static json_object *describe_markers(json_object *markers)
{
    EACH_ITEM (marker, markers)
        json_object_object_del(marker, "sha256");
    return json_object_get(markers);
}

json_object *report_make(struct verify_run *verify, json_object *checks, json_object *baseline)
{
    json_object *report = new_pair("version", json_object_new_int(REPORT_VERSION));
    json_object *summary = summarise(checks);
    json_object *beyond = json_new_text_array(beyond_scope);
    const bool strict = verify->options->strict;

    if (!strcmp(verify->engine, "qemu"))
        json_append_text(beyond, "QEMU's emulator as a boundary: under this engine the jail is the "
                                 "only one.");
    if (!strcmp(verify->engine, "libvirt"))
        json_append_text(beyond, "libvirt itself, what its AppArmor or SELinux rules allow, and "
                                 "QEMU as a boundary.");
    json_set_flag(report, "ok",
                  number_at(summary, "fail") == 0 &&
                      (!strict || !number_at(summary, "not_tested")));
    json_set_flag(report, "strict", strict);
    json_set(report, "summary", summary);
    json_set_text(report, "started", calendar_format(verify->started).text);
    json_set_text(report, "finished", calendar_format(calendar_now()).text);
    json_set(report, "subject", describe_subject(verify));
    json_set(report, "checks", checks);
    json_set(report, "differences", json_object_get(verify->differences));
    json_set(report, "beyond_scope", beyond);
    json_set(report, "markers", describe_markers(verify->markers));
    json_set(report, "inventory", describe_inventory(value_at(verify->tool.answers, "inventory")));
    json_set(report, "controls", controls_describe(checks));
    json_set(report, "commands", describe_commands(verify->commands));
    if (baseline) {
        json_object *since = new_pair("started", new_text("%s", text_at(baseline, "started")));
        json_set(since, "changes", baseline_compare(baseline, report));
        json_set(report, "baseline", since);
    }
    return report;
}

json_object *report_tally(json_object *report)
{
    return new_text("%" PRId64 " passed, %" PRId64 " failed, %" PRId64 " not tested",
                    number_at(report, "summary.pass"), number_at(report, "summary.fail"),
                    number_at(report, "summary.not_tested"));
}
