/* mayfly doctor: which engines and jail layers work on this host, and what to do if not. */
#include <stdio.h>
#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/paths.h"
#include "vmm/cli/command.h"
#include "vmm/engine/engine.h"
#include "vmm/engine/guest.h"
#include "vmm/engine/scratch.h"
#include "vmm/image/image.h"
#include "vmm/jail/jail.h"
#include "vmm/server/cgroup_root.h"

extern const struct seccomp_filter seccomp_qemu;

static bool add_finding(json_object *section, const char *name, bool works, const char *detail)
{
    json_object *finding = json_new_object();

    json_set_flag(finding, "ok", works);
    json_set_text(finding, "detail", detail);
    json_set(section, name, finding);
    return works;
}

static json_object *add_section(json_object *report, const char *name)
{
    json_object *section = json_new_object();

    json_set(report, name, section);
    return section;
}

static int check_files(struct error *err)
{
    static const char *const names[] = {"mayfly-supervisor", "mayfly-monitor", "probe", "vmlinux",
                                        "initramfs"};
    SCOPED_IMAGE struct image image = IMAGE_NONE;

    for (size_t i = 0; i < ARRAY_LEN(names); i++) {
        SCOPED_FD int fd = paths_open_shipped(names[i], err);
        if (fd < 0)
            return -1;
    }
    return image_open(&image, IMAGE_DEFAULT, err);
}

static int check_state(char path[PATH_MAX], struct error *err)
{
    SCOPED_FD int disk = paths_state(path, err) < 0 ? -1 : scratch_create(VM_DISK_MIN, err);

    return disk < 0 ? -1 : scratch_format(disk, VM_DISK_MIN, err);
}

static bool examine_setup(json_object *section)
{
    char state[PATH_MAX];
    struct error err;

    bool files = check_files(&err) == 0;
    add_finding(section, "files", files,
                files ? "the monitor, guest kernel, agent and default image are here"
                      : err.message);
    bool usable = check_state(state, &err) == 0;
    return add_finding(section, "state", usable, usable ? state : err.message) && files;
}

static void examine_cgroup(json_object *section, const char *setting)
{
    char path[PATH_MAX];
    struct error err;
    const bool found = cgroup_root_find(setting, path, &err) == 0;
    SCOPED_FREE char *detail =
        found ? text_format("a server started like this gives each sandbox a cgroup below %s", path)
              : text_format("%s. %s", err.message,
                            cgroup_root_is_required(setting)
                                ? "A server will not start with this --cgroup"
                                : "A server works without, but CPU time and I/O are then not "
                                  "shared fairly between keys. To have them, start it with "
                                  "'systemd-run --scope -p Delegate=yes', or give it --cgroup");

    add_finding(section, "cgroup", found, detail);
}

static void add_layer(json_object *section, const char *name, bool works, const char *effect,
                      const struct error *why, const char *remedy)
{
    char detail[2 * ERROR_MESSAGE_MAX];

    if (!works)
        snprintf(detail, sizeof(detail), "%s. The other layers still apply. %s", why->message,
                 remedy);
    add_finding(section, name, works, works ? effect : detail);
}

/* Returns the jail layers that work, as bits of enum jail_layer, or -1 if no jail can be made. */
static int examine_jail(json_object *section)
{
    struct jail_probe allowed;
    struct error err;

    if (jail_probe(&seccomp_qemu, &allowed, &err) < 0) {
        add_finding(section, "seccomp", false, err.message);
        return -1;
    }
    add_finding(section, "seccomp", true,
                "only listed system calls; not root, no capabilities, no new privileges");
    add_layer(section, "namespaces", allowed.layers & JAIL_NAMESPACES,
              "an empty file system and network, and no other process in sight",
              &allowed.no_namespaces,
              "To have it on Ubuntu, give mayfly an AppArmor profile that allows 'userns'; in a "
              "container, allow user namespaces in its seccomp and AppArmor profiles; elsewhere, "
              "check the sysctl user.max_user_namespaces");
    add_layer(section, "landlock", allowed.layers & JAIL_LANDLOCK, "no access to the host's files",
              &allowed.no_landlock,
              "To have it, boot Linux 5.13 or later with 'landlock' in its lsm= list");
    return (int)allowed.layers;
}

static int check_engine(const struct engine *engine, int layers, struct error *err)
{
    if (engine_check(engine, true, err) < 0)
        return -1;
    if (layers < 0)
        return fail(err, ERROR_WEAK_JAIL, "no engine runs without a jail");
    if (layers == 0 && engine_is_emulated(engine) && !engine_is_libvirt(engine))
        return fail(err, ERROR_WEAK_JAIL,
                    "with no namespaces or Landlock it needs --allow-weak-jail");
    return 0;
}

/* Starts a VM of the minimum size, on the default image. */
static struct vm *start_small_vm(const struct engine *engine, struct error *err)
{
    SCOPED_IMAGE struct image image = IMAGE_NONE;

    if (image_open(&image, IMAGE_DEFAULT, err) < 0)
        return NULL;
    const struct vm_spec spec = {.vm_size = {VM_MEMORY_MIN, VM_DISK_MIN, 1},
                                 .root = image.root,
                                 .root_digest = image.digest,
                                 .allow_weak_jail = true};
    return vm_start(engine, &spec, err);
}

/* A host may boot a guest but fail to restore one. So start a clone of a template, and check that
 * its agent answers. */
static int try_clone(const struct engine *engine, struct error *err)
{
    SCOPED_VM struct vm *vm = start_small_vm(engine, err);
    SCOPED_GUEST struct guest guest = GUEST_NONE;

    if (vm && guest_open(&guest, vm, -1, err) == 0 && guest_confirm(&guest, err) == 0)
        return 0;
    guest_explain(&guest, err);
    return fail_within(err, "KVM runs a guest, but a clone of a template does not start");
}

/* Starts a libvirt domain, because its confinement can be measured only while it runs. */
static int try_domain(const struct engine *engine, struct confinement *confinement,
                      struct error *err)
{
    SCOPED_VM struct vm *vm = start_small_vm(engine, err);

    if (!vm)
        return -1;
    *confinement = *vm_confinement(vm);
    return 0;
}

static void examine_libvirt(json_object *section, const struct engine *engine, int layers)
{
    const char *name = engine_name(engine);
    struct confinement confinement;
    struct error err;

    if (check_engine(engine, layers, &err) < 0 || try_domain(engine, &confinement, &err) < 0) {
        add_finding(section, name, false, err.message);
        return;
    }
    const struct libvirt_uri *uri = libvirt_uri_chosen(&err);
    const bool runs = confinement_is_boundary(&confinement) || (uri && uri->is_named);
    char detail[2 * ERROR_MESSAGE_MAX];

    snprintf(detail, sizeof(detail), "%s%s", confinement_describe(&confinement).text,
             runs ? "" : ". As it is, it needs --connect or --allow-weak-jail");
    add_finding(section, name, runs, detail);
    confinement_report(&confinement, json_get(section, name, json_type_object));
}

/* Returns the name of the engine that "auto" takes. */
static const char *examine_engines(json_object *section, int layers)
{
    const char *chosen = NULL;

    for (const struct engine *const *engine = engines; *engine; engine++) {
        struct error err;

        if (engine_is_libvirt(*engine)) {
            examine_libvirt(section, *engine, layers);
            continue;
        }
        const bool eligible = check_engine(*engine, layers, &err) == 0;
        const bool works = eligible && (!engine_can_save(*engine) || try_clone(*engine, &err) == 0);
        add_finding(section, engine_name(*engine), works,
                    works ? engine_summary(*engine) : err.message);
        if (eligible && !chosen)
            chosen = engine_name(*engine);
    }
    return chosen;
}

static void print_section(json_object *report, const char *key, const char *title)
{
    json_object *section = json_get(report, key, json_type_object);

    printf("%s\n", title);
    json_object_object_foreach (section, name, finding) {
        printf("  %-11s %-4s %s\n", name, json_get_flag(finding, "ok") ? "ok" : "no",
               json_get_text(finding, "detail"));
    }
}

static void print_report(json_object *report, const char *engine)
{
    print_section(report, "engines", "Engines");
    print_section(report, "jail", "Jail");
    print_section(report, "limits", "Limits");
    print_section(report, "setup", "Set-up");
    if (json_get_flag(report, "ok"))
        printf("\nTasks will run on the %s engine.\n", engine);
    else
        printf("\nTasks cannot run here yet: see the lines marked \"no\".\n");
}

static bool as_json;
static const char *connect_uri;
static const char *cgroup;

static int examine(char **operands, struct error *err)
{
    SCOPED_JSON json_object *report = json_new_object();
    const char *asked = NULL;

    (void)operands;
    if (connect_uri && engine_connect(connect_uri, &asked, err) < 0)
        return -1;
    bool ready = examine_setup(add_section(report, "setup"));
    examine_cgroup(add_section(report, "limits"), cgroup);
    int layers = examine_jail(add_section(report, "jail"));
    json_object *findings = add_section(report, "engines");
    const char *chosen = examine_engines(findings, layers);
    json_set_text(report, "auto", chosen);
    chosen = asked ? asked : chosen;
    if (chosen && !json_get_flag(json_get(findings, chosen, json_type_object), "ok"))
        chosen = NULL;
    json_set_flag(report, "ok", ready && chosen);

    if (as_json)
        puts(json_format(report, true, NULL));
    else
        print_report(report, chosen);
    return ready && chosen ? 0 : EXIT_MAYFLY;
}

const struct command command_doctor = {
    .name = "doctor",
    .summary = "say which engines and jail layers work here, and why not",
    .description =
        "Tries each engine and each layer of the jail, and says how to mend what does not work.\n"
        "Exits 0 if sandboxes can run here, and 125 if not.\n",
    .examples = "# See what works on this host\n"
                "mayfly doctor\n",
    .options = OPTIONS(
        {"--json", option_flag, &as_json, "print JSON", NULL},
        {"--connect URI", option_once, &connect_uri,
         "the libvirt to try; the exit status is then about that engine", NULL},
        {"--cgroup FOLDER", option_once, &cgroup, "as for 'mayfly serve'", "$MAYFLY_CGROUP"}),
    .run = examine,
};
