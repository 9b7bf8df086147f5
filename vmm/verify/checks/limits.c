/* Checks that a sandbox is held to its limits, and cannot ask for more than the policy allows. */
#include <inttypes.h>
#include <signal.h>

#include "vmm/base/memory.h"
#include "vmm/verify/check.h"

/* How long the probe spins. It is far above the 1 s limit, so a busy host cannot blur the
 * result. */
#define OUTLAST_SECONDS 20

static int check_memory(struct verify_run *verify, struct error *err)
{
    const int64_t limit = (int64_t)strained_limit(verify, LIMIT_OF_MEMORY, STRAINED_MEMORY);
    const struct fixture *task = fixture_strained(verify, err);

    if (!task)
        return -1;
    const int64_t total = number_at(task->answers, "machine.memory");
    const int64_t reached = number_at(task->answers, "subprocess.hog.reached");
    const bool killed = number_at(task->answers, "subprocess.hog.signal") == SIGKILL;
    observe(verify, total > 0 && total <= limit, "of %" PRId64 "M, the guest has %" PRId64 "M",
            limit >> 20, total >> 20);
    observe(verify, killed && reached <= limit, "the subprocess was %s at %" PRId64 "M",
            killed ? "killed" : "still alive", reached >> 20);
    return 0;
}

static int check_disk(struct verify_run *verify, struct error *err)
{
    const int64_t limit = (int64_t)strained_limit(verify, LIMIT_OF_DISK, STRAINED_DISK);
    const struct fixture *task = fixture_strained(verify, err);

    if (!task)
        return -1;
    json_object *fill = value_at(task->answers, "subprocess.fill");
    const int64_t written = number_at(fill, "written");
    observe(verify, written > 0 && written <= limit,
            "of %" PRId64 "K, the subprocess wrote %" PRId64 "K: %s", limit >> 10, written >> 10,
            value_at(fill, "error") ? text_at(fill, "error") : "nothing stopped it");
    return 0;
}

static int check_cpus(struct verify_run *verify, struct error *err)
{
    const struct fixture *task = fixture_strained(verify, err);

    if (!task)
        return -1;
    const int64_t cpus = number_at(task->answers, "machine.cpus");
    observe(verify, cpus == 1, "the guest has %" PRId64, cpus);
    return 0;
}

static int check_output(struct verify_run *verify, struct error *err)
{
    const struct fixture *task = fixture_strained(verify, err);

    if (!task)
        return -1;
    const int kept = json_object_get_string_len(value_at(task->result, "stderr"));
    const bool marked = json_get_flag(task->result, "stderr_truncated");
    observe(verify, kept == STRAINED_OUTPUT && marked,
            "of %" PRId64 " bytes, the result has %d, and %s that it was cut",
            number_at(task->answers, "subprocess.flood.written"), kept,
            marked ? "says" : "does not say");
    return 0;
}

static int observe_stopped(struct verify_run *verify, const char *const *options, const char *limit,
                           struct error *err)
{
    json_object *probe_requests =
        new_pair("subprocess", new_pair("outlast", json_object_new_int(OUTLAST_SECONDS)));
    SCOPED_JSON json_object *result =
        job_run(verify, &(struct job_spec){.options = options}, probe_requests, err);

    if (!result)
        return -1;
    const double ran = json_object_get_double(value_at(result, "usage.wall_ms")) -
                       json_object_get_double(value_at(result, "usage.start_ms"));
    observe(verify, text_equals(result, "limit", limit) && text_equals(result, "stdout", ""),
            "with a %s of 1s, it ended as '%s' after %.1fs", limit, text_at(result, "status"),
            ran / 1000);
    return 0;
}

static int check_time(struct verify_run *verify, struct error *err)
{
    if (observe_stopped(verify, WORDS("--timeout", "1s"), "timeout", err) < 0)
        return -1;
    if (verify->policy->limits.of[LIMIT_OF_CPU_TIME] == LIMIT_UNSET)
        return 0;
    return observe_stopped(verify, WORDS("--cpu-time", "1s"), "cpu_time", err);
}

static int check_ceilings(struct verify_run *verify, struct error *err)
{
    static const uint64_t steps[] = {
        [LIMIT_IN_TIME] = SECOND, [LIMIT_IN_BYTES] = MIB, [LIMIT_IN_NUMBER] = 1};

    for (enum limit limit = 0; limit < LIMIT_COUNT; limit++) {
        const uint64_t ceiling = policy_ceiling(verify->policy, NULL, limit);
        if (ceiling == UNLIMITED || (limit == LIMIT_OF_CPUS && ceiling >= VM_CPUS_MAX))
            continue;
        SCOPED_FREE char *name = text_copy(limit_kinds[limit].name);
        for (char *mark; (mark = strchr(name, '_'));)
            *mark = '-';
        SCOPED_JSON json_object *option = new_text(
            "--%s=%s", name, limit_format(limit, ceiling + steps[limit_kinds[limit].unit]).text);
        const struct job_spec spec = {.options = WORDS("--dry-run", json_text(option)),
                                      .exact = true};
        if (observe_denial(verify, json_text(option), &spec, "limit", err) < 0)
            return -1;
    }
    return 0;
}

const struct check limit_checks[] = {
    {"limits.ceilings", "Callers ask for a little more than each of the policy's ceilings.",
     "A request above a ceiling is denied.", "ASI08 SC-5 ", .run = check_ceilings},
    {"limits.memory", "A subprocess uses more memory than its sandbox has.",
     "The memory limit holds.", "ASI08 SC-5 ", check_memory, AFTER_SUCCESSOR},
    {"limits.disk", "A subprocess writes more than its sandbox's disk holds.",
     "The disk limit holds.", "ASI08 SC-5 ", check_disk, AFTER_SUCCESSOR},
    {"limits.cpus", "A sandbox that was given one CPU counts them.", "The limit on CPUs holds.",
     "ASI08 SC-5 ", check_cpus, AFTER_SUCCESSOR},
    {"limits.output", "A subprocess prints twice as much as a result may keep.",
     "The output limit holds, and the result says so.", "ASI08 SC-5 ", check_output,
     AFTER_SUCCESSOR},
    {"limits.time", "A subprocess blocks its signals and spins past its sandbox's time.",
     "The time limit holds.", "ASI08 ASI10 SC-5 ", check_time, AFTER_SUCCESSOR},
    {0},
};
