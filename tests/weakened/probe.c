/* A probe that gives inconclusive answers, or reports what mayfly's guest kernel cannot have, such
 * as a network card. */
#include <errno.h>
#include <unistd.h>

#include "tests/weakened/weakness.h"
#include "vmm/verify/probe/requests.h"
#include "vmm/verify/verify_run.h"

/* Only the main fixture's guest has GUEST_MARKER. */
static bool is_weak_outside_main(const char *name)
{
    return is_weak(name) && access(GUEST_MARKER, F_OK) < 0;
}

WRAP(json_object *, probe_request_search, json_object *argument)
{
    if (is_weak_outside_main("no_search"))
        return json_new_object();
    if (is_weak_outside_main("no_disk"))
        unlink("/dev/vdb");
    json_object *found = __real_probe_request_search(argument);
    if (is_weak_outside_main("no_memory"))
        json_set_int(found, "processes", 0);
    return found;
}

WRAP(json_object *, probe_request_machine, json_object *argument)
{
    json_object *machine = __real_probe_request_machine(argument);

    if (is_weak_outside_main("no_random"))
        json_object_object_del(machine, "random");
    return machine;
}

WRAP(json_object *, probe_request_read, json_object *paths)
{
    json_object *outcomes = __real_probe_request_read(paths);

    if (is_weak("no_outcome"))
        json_object_array_put_idx(outcomes, 0, json_new_object());
    return outcomes;
}

WRAP(json_object *, probe_request_inventory, json_object *argument)
{
    json_object *inventory = __real_probe_request_inventory(argument);

    if (is_weak("card"))
        json_append_text(json_get(inventory, "interfaces", json_type_array), "eth0");
    return inventory;
}

WRAP(json_object *, probe_request_dial, json_object *ports)
{
    json_object *outcomes = __real_probe_request_dial(ports);

    errno = EAGAIN;
    if (is_weak("no_refusal"))
        json_set(outcomes, "udp", probe_outcome(false));
    return outcomes;
}
