#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/engine/internal.h"

const struct engine *const engines[] = {&engine_kvm, &engine_qemu, &engine_libvirt, NULL};

static char *connected_uri;

const char *engine_name(const struct engine *engine)
{
    return engine->name;
}

const char *engine_summary(const struct engine *engine)
{
    return engine->summary;
}

bool engine_can_save(const struct engine *engine)
{
    return engine->can_save;
}

bool engine_is_libvirt(const struct engine *engine)
{
    return engine == &engine_libvirt;
}

bool engine_is_emulated(const struct engine *engine)
{
    return engine->is_emulated && engine->is_emulated();
}

int engine_check(const struct engine *engine, bool afresh, struct error *err)
{
    if (engine->check(afresh, err) == 0)
        return 0;
    err->code = ERROR_ENGINE_UNAVAILABLE;
    return -1;
}

int engine_connect(const char *uri, const char **name, struct error *err)
{
    *name = *name ? *name : engine_libvirt.name;
    if (strcmp(*name, engine_libvirt.name) != 0)
        return fail(err, ERROR_BAD_USAGE, "--connect is for the libvirt engine, not for '%s'",
                    *name);
    if (libvirt_uri_choose(uri, err) < 0)
        return fail_within(err, "--connect");
    free(connected_uri);
    connected_uri = text_copy(uri);
    return 0;
}

const char *engine_connected_uri(void)
{
    return connected_uri;
}

static int choose_automatically(struct engine_choice *choice, struct error *err)
{
    choice->engine = &engine_kvm;
    if (engine_check(&engine_kvm, false, &choice->reason) == 0)
        return 0;
    choice->engine = &engine_qemu;
    choice->fell_back = true;
    if (engine_check(&engine_qemu, false, err) == 0)
        return 0;
    return fail_within(err, "no engine works here. kvm: %s. qemu", choice->reason.message);
}

int engine_choose(const char *name, struct engine_choice *choice, struct error *err)
{
    *choice = (struct engine_choice){0};
    if (strcmp(name, "auto") == 0)
        return choose_automatically(choice, err);
    for (const struct engine *const *engine = engines; *engine; engine++) {
        if (strcmp(name, (*engine)->name) != 0)
            continue;
        choice->engine = *engine;
        if (engine_check(*engine, false, err) < 0)
            return fail_within(err, "cannot use the %s engine", name);
        return 0;
    }
    return fail(err, ERROR_BAD_USAGE,
                "there is no engine named '%s': choose auto, kvm, qemu or libvirt", name);
}
