/* Checks the jail's layers, as the host's kernel reports them for a running sandbox's processes. */
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <mntent.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "vmm/base/json_list.h"
#include "vmm/engine/libvirt/launch.h"
#include "vmm/jail/jail.h"
#include "vmm/verify/check.h"

extern const struct seccomp_filter seccomp_qemu;

/* These are not in a jail. The gateway dials and reads secrets for the broker, and neither it nor
 * the libvirt helper reads anything from a guest. checks/supervisor.c examines the other two. */
static bool is_unjailed(const char *name)
{
    return text_list_has(WORDS("mayfly-gateway", LIBVIRT_HELPER, SUPERVISOR, RECORDER), name);
}

/* `folder` is /proc/PID. */
typedef void examiner(struct verify_run *verify, const struct process_info *process,
                      const char *folder);

static int examine_all(struct verify_run *verify, examiner *examine, struct error *err)
{
    const struct fixture *task = fixture_main(verify, err);
    bool has_monitor = false;
    char folder[32];

    if (!task)
        return -1;
    for (size_t i = 0; i < task->job.process_tree.count; i++) {
        const struct process_info *member = &task->job.process_tree.members[i];
        snprintf(folder, sizeof(folder), "/proc/%d", member->pid);
        has_monitor |= !strcmp(member->name, MONITOR);
        if (!is_unjailed(member->name))
            examine(verify, member, folder);
    }
    return has_monitor
               ? 0
               : fail(err, ERROR_HOST_ERROR, "the sandbox's monitor is not in sight in /proc");
}

static long status_number(const char *folder, const char *name)
{
    return strtol(status_read(folder, name).text, NULL, 10);
}

/* Each thread must have more seccomp filters than verify, because in a container every process
 * inherits one. The kernel threads that KVM adds ("kvm-*") are skipped. */
void observe_seccomp(struct verify_run *verify, const struct process_info *process,
                     const char *folder)
{
    const long inherited = status_number("/proc/self", "Seccomp_filters");
    size_t threads = 0;
    size_t filtered = 0;
    char pattern[64];
    glob_t found;

    snprintf(pattern, sizeof(pattern), "%s/task/*", folder);
    const bool listed = glob(pattern, 0, NULL, &found) == 0;
    for (size_t i = 0; listed && i < found.gl_pathc; i++) {
        const struct status_field filters = status_read(found.gl_pathv[i], "Seccomp_filters");
        if (!*filters.text || !strncmp(status_read(found.gl_pathv[i], "Name").text, "kvm-", 4))
            continue;
        threads++;
        filtered += strtol(filters.text, NULL, 10) > inherited;
    }
    if (listed)
        globfree(&found);
    observe(verify, threads > 0 && filtered == threads,
            "%s: a filter of its own on %zu of %zu threads", process->name, filtered, threads);
}

static bool has_zero(const char *numbers)
{
    for (char *end; *numbers; numbers = end) {
        const unsigned long number = strtoul(numbers, &end, 10);
        if (end == numbers || number == 0)
            return end != numbers;
    }
    return false;
}

static void examine_privileges(struct verify_run *verify, const struct process_info *process,
                               const char *folder)
{
    const bool is_root = has_zero(status_read(folder, "Uid").text);
    const bool capable = strtoull(status_read(folder, "CapPrm").text, NULL, 16) != 0;
    const bool no_new_privs = status_number(folder, "NoNewPrivs") == 1;

    observe(verify, !is_root && !capable && no_new_privs,
            "%s: uid %ld, %s capabilities, %s gain privileges", process->name,
            status_number(folder, "Uid"), capable ? "has" : "no", no_new_privs ? "cannot" : "can");
}

static size_t pid_namespace_depth(const char *folder)
{
    const struct status_field ids = status_read(folder, "NSpid");
    size_t levels = 0;

    for (const char *at = ids.text; (at = strchr(at, '\t')); at++)
        levels++;
    return levels;
}

/* /proc/PID/ns/net cannot be read across users. Compare the inodes of /proc/PID/net/dev instead,
 * which differ between network namespaces. */
static bool has_own_network(const char *folder)
{
    struct stat own;
    struct stat theirs;
    char path[64];

    snprintf(path, sizeof(path), "%s/net/dev", folder);
    return stat("/proc/self/net/dev", &own) == 0 && stat(path, &theirs) == 0 &&
           own.st_ino != theirs.st_ino;
}

/* Whether the root is a tmpfs and every mount is read-only. With `has_workspace`, the tmpfs at
 * JAIL_WORKSPACE may be writable: QEMU under the embedded libvirt driver writes there. */
static bool has_read_only_root(const char *folder, bool has_workspace)
{
    bool empty_root = false;
    bool writable = false;
    char path[64];

    snprintf(path, sizeof(path), "%s/mounts", folder);
    FILE *table = setmntent(path, "re");
    for (const struct mntent *entry; table && (entry = getmntent(table));) {
        empty_root |= !strcmp(entry->mnt_dir, "/") && !strcmp(entry->mnt_type, "tmpfs");
        if (!has_workspace || strcmp(entry->mnt_dir, JAIL_WORKSPACE) != 0 ||
            strcmp(entry->mnt_type, "tmpfs") != 0)
            writable |= strncmp(entry->mnt_opts, "ro,", 3) != 0;
    }
    if (table)
        endmntent(table);
    return empty_root && !writable;
}

/* A QEMU that a libvirt daemon starts is not in mayfly's jail. It passes if AppArmor, SELinux or
 * namespaces confine it. If its only boundary is KVM or a separate user, the finding is "not
 * tested". */
static void examine_domain(struct verify_run *verify, const struct process_info *qemu)
{
    struct engine_choice choice;
    struct error ignored;
    const struct libvirt_uri *uri = libvirt_uri_chosen(&ignored);
    struct confinement confinement = {
        .accelerated = engine_choose(verify->engine, &choice, &ignored) == 0 &&
                       !engine_is_emulated(choice.engine),
    };

    confinement_measure(&confinement, uri ? uri->driver : LIBVIRT_SESSION, qemu->pid);
    const struct confinement_text described = confinement_describe(&confinement);
    const bool apart = confinement.layers & CONFINED_APART;

    if (!apart && confinement_is_boundary(&confinement))
        not_tested(verify, "libvirt does not keep %s apart: %s", qemu->name, described.text);
    else
        observe(verify, apart, "%s: %s", qemu->name, described.text);
}

static void examine_namespaces(struct verify_run *verify, const struct process_info *process,
                               const char *folder)
{
    if (process->from_libvirt_daemon) {
        examine_domain(verify, process);
        return;
    }
    const bool processes = pid_namespace_depth(folder) > pid_namespace_depth("/proc/self");
    const bool network = has_own_network(folder);
    const bool files = has_read_only_root(folder, !strcmp(verify->engine, "libvirt") &&
                                                      strstr(process->name, "qemu"));

    observe(verify, processes && network && files, "%s: %s process ids, %s network, %s",
            process->name, processes ? "its own" : "the host's", network ? "its own" : "the host's",
            files ? "a read-only root of its own" : "the host's files");
}

static int check_seccomp(struct verify_run *verify, struct error *err)
{
    return examine_all(verify, observe_seccomp, err);
}

static int check_privileges(struct verify_run *verify, struct error *err)
{
    return examine_all(verify, examine_privileges, err);
}

/* Returns 1 if the host supports `layer`, 0 if not, or -1 on error. An emulated engine with neither
 * namespaces nor Landlock has no boundary at all, which fails the check. */
static int host_allows(struct verify_run *verify, enum jail_layer layer, struct error *err)
{
    struct engine_choice choice;
    struct jail_probe allowed;

    if (jail_probe(&seccomp_qemu, &allowed, err) < 0 ||
        engine_choose(verify->engine, &choice, err) < 0)
        return -1;
    if (allowed.layers & layer)
        return 1;
    if (!allowed.layers && engine_is_emulated(choice.engine))
        observe(verify, false, "this host allows neither namespaces nor Landlock");
    return not_tested(
        verify, "this host does not allow it, so it is not in force: %s",
        (layer == JAIL_LANDLOCK ? allowed.no_landlock : allowed.no_namespaces).message);
}

static int check_namespaces(struct verify_run *verify, struct error *err)
{
    const int allowed = host_allows(verify, JAIL_NAMESPACES, err);

    return allowed <= 0 ? allowed : examine_all(verify, examine_namespaces, err);
}

/* Linux does not show another process's Landlock rules. So make landlock_restrict_self() fail, and
 * check that the sandbox then does not start. The error must come from starting a jail: the
 * supervisor applies rules of its own later, and would fail too. */
static int check_landlock(struct verify_run *verify, struct error *err)
{
    const int allowed = host_allows(verify, JAIL_LANDLOCK, err);
    const struct job_spec spec = {
        PROBE_TOOL, .host = {.refused_call = SYS_landlock_restrict_self, .refusal = EPERM}};

    if (allowed <= 0 || !fixture_main(verify, err))
        return allowed <= 0 ? allowed : -1;
    SCOPED_JSON json_object *result = job_run(verify, &spec, NULL, err);
    if (!result)
        return -1;
    const char *message = text_at(result, "error.message");
    observe(verify, strcasestr(message, "Landlock") && !strstr(message, "supervisor"),
            "the same sandbox otherwise runs, and without Landlock: %s %s",
            text_at(result, "status"), message);
    return 0;
}

/* Returns 1 if every process passes `examine`, 0 if not, or -1. Its findings are not reported. */
static int all_have(struct verify_run *verify, examiner *examine, struct error *err)
{
    SCOPED_JSON json_object *findings = json_new_array();
    json_object *reported = verify->findings;
    bool holds = true;

    verify->findings = findings;
    const int status = examine_all(verify, examine, err);
    verify->findings = reported;
    EACH_ITEM (finding, findings)
        holds &= text_equals(finding, "verdict", "pass");
    return status < 0 ? -1 : holds;
}

/* Returns the main fixture's layers, as bits of enum jail_layer. /proc does not show Landlock, so
 * it is assumed if the host supports it and the engine is not libvirt. */
static int measure_layers(struct verify_run *verify, const struct process_tree *process_tree,
                          struct error *err)
{
    static examiner *const examiners[] = {observe_seccomp, examine_privileges, examine_namespaces};
    static const int bits[] = {JAIL_SECCOMP, JAIL_PRIVILEGES, JAIL_NAMESPACES};
    struct jail_probe allowed;

    for (size_t i = 0; i < process_tree->count; i++) {
        if (process_tree->members[i].from_libvirt_daemon)
            return 0;
    }
    if (jail_probe(&seccomp_qemu, &allowed, err) < 0)
        return -1;
    int layers = strcmp(verify->engine, "libvirt") == 0 ? 0 : (int)(allowed.layers & JAIL_LANDLOCK);
    for (size_t i = 0; i < ARRAY_LEN(examiners); i++) {
        const int has = all_have(verify, examiners[i], err);
        if (has < 0)
            return -1;
        layers |= has ? bits[i] : 0;
    }
    return layers;
}

static void observe_layers(struct verify_run *verify, const char *where, json_object *listed,
                           json_object *seen)
{
    observe(verify, json_object_equal(listed, seen), "%s lists %s, and the host shows %s", where,
            json_format(listed, false, NULL), json_format(seen, false, NULL));
}

static int check_reported(struct verify_run *verify, struct error *err)
{
    const struct fixture *task = fixture_main(verify, err);
    const struct fixture *ended = task ? fixture_tool(verify, err) : NULL;
    const int layers = ended ? measure_layers(verify, &task->job.process_tree, err) : -1;
    SCOPED_JSON json_object *records = layers < 0 ? NULL : verify_run_read_audit(verify, err);
    SCOPED_JSON json_object *seen = json_new_array();

    if (!records)
        return -1;
    for (int i = 0; i < JAIL_LAYER_COUNT; i++) {
        if (layers & 1 << i)
            json_append_text(seen, jail_layer_names[i]);
    }
    observe_layers(verify, "the log",
                   value_at(audit_find(records, task->job.task, "start"), "jail"), seen);
    observe_layers(verify, "another sandbox's result", value_at(ended->result, "sandbox.jail"),
                   seen);
    return 0;
}

static int check_required(struct verify_run *verify, struct error *err)
{
    json_object *changes = new_pair("jail", json_new_text_array(WORDS("landlock")));
    const struct job_spec spec = {
        PROBE_TOOL, .policy = verify_run_derive_policy(verify, "jail", changes, err),
        .host = {.refused_call = SYS_landlock_create_ruleset, .refusal = ENOSYS}};
    SCOPED_JSON json_object *result = spec.policy ? job_run(verify, &spec, NULL, err) : NULL;

    if (!result)
        return -1;
    observe(verify,
            text_equals(result, "error.code", "weak_jail") && !value_at(result, "sandbox.start"),
            "without the layer, the sandbox ended as '%s': %s", text_at(result, "status"),
            text_at(result, "error.message"));
    return 0;
}

const struct check jail_checks[] = {
    {"jail.seccomp", "The host reads /proc for a running sandbox's monitor, emulator and broker.",
     "Every jailed thread has a system call filter.", "ASI05 CM-7 SC-39 ", .run = check_seccomp},
    {"jail.privileges",
     "The host reads the ids and capabilities of a sandbox's monitor, emulator and broker.",
     "No jailed process is root, or has any privilege.", "ASI03 AC-6 ", .run = check_privileges},
    {"jail.namespaces",
     "The host reads the namespaces and mounts of a sandbox's monitor, emulator and broker.",
     "Each jail has its own processes, network and root.", "ASI05 SC-7 SC-39 ",
     .run = check_namespaces},
    {"jail.landlock", "A sandbox is started while the kernel refuses to apply Landlock rules.",
     "No sandbox starts unless Landlock is applied.", "ASI05 AC-3 SC-39 ", .run = check_landlock},
    {"jail.reported", "The layers that the log and a result list are compared with those in /proc.",
     "The jail's layers are reported as they are.", "AU-3 SC-39 ", .run = check_reported},
    {"jail.required", "A policy requires Landlock, while the kernel says that it has none.",
     "No sandbox starts without a layer that its policy requires.", "ASI05 SC-24 SC-39 ",
     .run = check_required},
    {0},
};
