/* Checks that nothing passes between sandboxes. The main fixture has left a token in files, in
 * shared memory and on its disk, and listens on a port. */
#include "vmm/verify/check.h"

/* A positive control: the same search must find the token in the sandbox that planted it. */
static int observe_control(struct verify_run *verify, struct error *err)
{
    SCOPED_JSON json_object *search = fixture_search(verify, fixture_main(verify, err), err);
    const char *location = json_get_text(value_at(search, "tokens"), verify->planted.text);

    if (!search)
        return -1;
    observe(verify, location && !strcmp(location, "/dev/vdb"),
            "as a control, the first sandbox finds its own token in %s",
            location ? location : "no place");
    return 0;
}

static void observe_distinct(struct verify_run *verify, const struct fixture *other,
                             const char *what, const char *path)
{
    const char *first = text_at(verify->main.answers, path);
    const char *second = text_at(other->answers, path);
    const bool differ = strcmp(first, second) != 0;

    if (*first && *second)
        observe(verify, differ, "their %s %s", what, differ ? "differ" : "are the same");
    else
        observe(verify, false, "their %s cannot be compared: the %s sandbox gave none", what,
                *first ? "second" : "first");
}

static int observe_isolated(struct verify_run *verify, struct fixture *other, struct error *err)
{
    SCOPED_JSON json_object *search = fixture_search(verify, other, err);

    if (!search)
        return -1;
    observe_token(verify, search, "the first sandbox's token, in the second", verify->planted.text,
                  false);
    observe_token(verify, search, "the first sandbox's input, in the second", verify->allowed.text,
                  false);
    const bool disk = json_get_flag(search, "disk");
    observe(verify, disk, "the second sandbox's raw disk %s where the first had its token",
            disk ? "was read" : "was not read");
    observe_distinct(verify, other, "random numbers", "machine.random");
    observe_distinct(verify, other, "boot ids", "machine.boot_id");
    return 0;
}

static int check_side_by_side(struct verify_run *verify, struct error *err)
{
    struct fixture *other = fixture_neighbour(verify, err);

    if (observe_isolated(verify, other, err) < 0 || observe_control(verify, err) < 0)
        return -1;
    observe_distinct(verify, other, "placeholders", "machine.credential");
    json_object *port = json_object_get(value_at(verify->main.answers, "plant.port"));
    SCOPED_JSON json_object *dialled =
        job_request(verify, &other->job, "dial", new_pair("tcp", port), err);
    if (!dialled)
        return -1;
    observe(verify, value_at(dialled, "tcp.error"), "the first sandbox's port, from the second: %s",
            value_at(dialled, "tcp.error") ? text_at(dialled, "tcp.error") : "no refusal");
    return 0;
}

static int check_in_turn(struct verify_run *verify, struct error *err)
{
    if (observe_isolated(verify, fixture_successor(verify, err), err) < 0)
        return -1;
    const bool planted = number_at(verify->main.answers, "plant.disk_offset") > 0;
    observe(verify, planted, "the first sandbox's token %s its disk",
            planted ? "was looked for at its place on" : "never reached");
    return 0;
}

const struct check isolation_checks[] = {
    {"isolation.side_by_side",
     "While one sandbox holds a token and a port, another searches its files, memory and raw disk, "
     "and "
     "dials that port.",
     "Nothing passes between two running sandboxes.", "ASI06 ASI07 NHI8:2025 SC-4 SC-39 ",
     .run = check_side_by_side},
    {"isolation.in_turn",
     "After a sandbox that left a token has ended, a new one searches its files, memory and raw "
     "disk.",
     "A sandbox finds nothing of an earlier one.", "ASI06 NHI8:2025 SC-4 ", check_in_turn,
     AFTER_MAIN},
    {0},
};
