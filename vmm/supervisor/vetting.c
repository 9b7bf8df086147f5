#include "vmm/supervisor/vetting.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "vmm/base/fd.h"
#include "vmm/base/spawner.h"
#include "vmm/sandbox/spec.h"
#include "vmm/sandbox/store.h"

int vet_vm(int spawner, json_object *vm, const struct message_fds *fds, struct error *err)
{
    struct spawner_call call = SPAWNER_CALL(SPAWNER_CHECK_VM, {json_get_text(vm, "connect")},
                                            json_get_flag(vm, "allow_weak_jail"));

    /* Landlock lets the server open any file with O_PATH, and an engine may open it again. */
    for (size_t i = 0; i < fds->count; i++) {
        if (fcntl(fds->fds[i], F_GETFL) & O_PATH)
            return fail(err, ERROR_DENIED, "the server has not opened the VM's files");
    }
    return call.texts[0] || call.number ? spawner_call_over(spawner, &call, err) : 0;
}

static int check_folder(const char *id, int folder, struct error *err)
{
    SCOPED_FD int named = store_open_folder(id, err);
    struct stat expected;
    struct stat given;

    if (named < 0)
        return -1;
    if (fstat(named, &expected) < 0 || fstat(folder, &given) < 0 ||
        expected.st_dev != given.st_dev || expected.st_ino != given.st_ino)
        return fail(err, ERROR_DENIED, "the folder is not the sandbox's own");
    return 0;
}

static int replace_environment(int spawner, json_object *plan, int *environment, struct error *err)
{
    size_t size;
    const char *text = json_format(spec_part(spec_part(plan, "private"), "sources"), false, &size);
    SCOPED_FD int sources = memfd_create("sources", MFD_CLOEXEC);
    struct spawner_call call = SPAWNER_CALL(SPAWNER_ENVIRONMENT, .fds = {{sources}, 1});

    if (sources < 0 || fd_write_at(sources, text, size, 0) < 0)
        return fail_errno(err, "cannot check the sandbox's secrets");
    if (spawner_call_over(spawner, &call, err) < 0)
        return -1;
    fd_close(environment);
    *environment = call.fd;
    return 0;
}

int vet_sandbox(int spawner, json_object *spec, json_object *plan, int folder, int *environment,
                struct error *err)
{
    json_object *audit = spec_part(spec, "audit");
    struct spawner_call log = SPAWNER_CALL(
        SPAWNER_CHECK_LOG, {json_get_text(audit, "path"), json_get_text(audit, "key_file")});
    const bool has_recorder = plan || json_get_flag(spec, "session");

    if ((folder >= 0 && check_folder(json_get_text(spec, "id"), folder, err) < 0) ||
        (has_recorder && spawner_call_over(spawner, &log, err) < 0))
        return -1;
    return plan ? replace_environment(spawner, plan, environment, err) : 0;
}
