/* Weaknesses in the jail, the machine and the audit log. */
#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "tests/weakened/weakness.h"
#include "vmm/audit/audit.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/paths.h"
#include "vmm/engine/engine.h"
#include "vmm/engine/scratch.h"
#include "vmm/jail/jail.h"
#include "vmm/jail/landlock.h"
#include "vmm/jail/namespaces.h"
#include "vmm/jail/privilege.h"
#include "vmm/sandbox/launch.h"

#define ARGUMENTS_MAX 128

WRAP(int, paths_shipped, const char *name, char path[PATH_MAX], struct error *err)
{
    char other[64];

    if (strncmp(name, "mayfly-", strlen("mayfly-")) != 0 || !is_weak(name + strlen("mayfly-")))
        return __real_paths_shipped(name, path, err);
    snprintf(other, sizeof(other), "../../tests/weakened-%s", name + strlen("mayfly-"));
    return __real_paths_shipped(other, path, err);
}

WRAP(int, jail_spawn, const struct jail_spec *spec, struct child *child, struct error *err)
{
    const char *argv[ARGUMENTS_MAX] = {0};
    struct jail_spec changed = *spec;
    size_t count = 0;

    for (; count < ARGUMENTS_MAX - 3 && spec->argv[count]; count++)
        argv[count] = spec->argv[count];
    if (is_weak("device") && strstr(spec->program, "qemu-system")) {
        argv[count++] = "-device";
        argv[count] = "virtio-rng-device";
        changed.argv = argv;
    }
    return __real_jail_spawn(&changed, child, err);
}

WRAP(int, seccomp_enter_keyed, const struct seccomp_filter *filter, uint64_t key, struct error *err)
{
    return is_weak("seccomp") ? 0 : __real_seccomp_enter_keyed(filter, key, err);
}

WRAP(int, privilege_drop, uid_t owner, pid_t host_pid, bool namespaces, struct error *err)
{
    return is_weak("privileges") ? 0 : __real_privilege_drop(owner, host_pid, namespaces, err);
}

WRAP(unsigned long, namespaces_clone_flags, uid_t owner)
{
    return __real_namespaces_clone_flags(owner) & ~(is_weak("namespaces") ? CLONE_NEWNET : 0UL);
}

WRAP(int, jail_require, unsigned layers, struct error *err)
{
    return __real_jail_require(is_weak("optional") ? 0 : layers, err);
}

WRAP(int, confinement_require, const struct confinement *confinement, unsigned jail,
     struct error *err)
{
    return __real_confinement_require(confinement, is_weak("optional") ? 0 : jail, err);
}

WRAP(void, confinement_report, const struct confinement *confinement, json_object *object)
{
    struct confinement changed = *confinement;

    changed.jail ^= is_weak("misreport") ? JAIL_NAMESPACES : 0U;
    __real_confinement_report(&changed, object);
}

static bool is_confining_self;

WRAP(int, jail_confine_self, struct error *err)
{
    is_confining_self = true;
    return is_weak("unconfined") ? 0 : __real_jail_confine_self(err);
}

/* "jail_landlock" leaves the supervisor its own rules. */
WRAP(int, landlock_enter, int rules, struct error *err)
{
    if (is_weak("landlock") || (is_weak("jail_landlock") && !is_confining_self))
        return 0;
    return __real_landlock_enter(rules, err);
}

/* With "unwiped" the supervisor wipes only copies of the variables. With "copied" it wipes the
 * originals, and the copies stay in its heap. */
WRAP(int, supervisor_fork, struct supervisor_handle *handle, int (*serve)(void), struct error *err)
{
    for (char **variable = environ; *variable; variable++) {
        if (is_weak("unwiped"))
            *variable = text_copy(*variable);
        if (is_weak("copied"))
            (void)!text_copy(*variable);
    }
    return __real_supervisor_fork(handle, serve, err);
}

/* Leaks a process, as if a monitor had no parent-death signal. */
static void leave_orphan(void)
{
    if (fork() != 0)
        return;
    prctl(PR_SET_NAME, "orphan", 0, 0, 0);
    close_range(0, ~0U, 0);
    sleep(60);
    _exit(0);
}

WRAP(struct vm *, vm_start, const struct engine *engine, const struct vm_spec *spec,
     struct error *err)
{
    struct vm_spec changed = *spec;

    if (is_weak("shape") && spec->vm_size.memory < 128 * MIB)
        changed.vm_size = (struct vm_size){2 * spec->vm_size.memory, 2 * spec->vm_size.disk, 2};
    if (is_weak("orphan"))
        leave_orphan();
    return __real_vm_start(engine, &changed, err);
}

WRAP(int, scratch_create, uint64_t size, struct error *err)
{
    SCOPED_FD int state = is_weak("leftover") ? paths_open_state(".", err) : -1;
    SCOPED_FD int named = openat(state, "scratch.img", O_WRONLY | O_CREAT | O_CLOEXEC, 0600);

    (void)named;
    return __real_scratch_create(size, err);
}

WRAP(int, audit_add, struct audit *log, const char *event, json_object *context,
     json_object *details, struct error *err)
{
    const char *verdict = json_get_text(details, "verdict");
    const char *error = json_get_text(json_get(details, "error", json_type_object), "code");

    if (is_weak("unrecorded") && error && !strcmp(error, "host_error"))
        return 0;
    if (is_weak("silent") && verdict && !strcmp(verdict, "deny"))
        return 0;
    return __real_audit_add(log, event, context, details, err);
}
