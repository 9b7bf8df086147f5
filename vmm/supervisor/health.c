#include "vmm/supervisor/health.h"

#include "vmm/base/calendar.h"
#include "vmm/supervisor/command.h"

/* A run's guest is pinged when it has been quiet. The interval grows with the command's age, so
 * that many idle VMs cost little. */
#define PING_INTERVAL_MIN (1 * SECOND)
#define PING_INTERVAL_MAX (30 * SECOND)
#define CPU_CHECK_MIN (10 * MILLISECOND)

void health_expect_welcome(struct health *health, int64_t timeout)
{
    health->answer_due = time_after(clock_now(), timeout);
}

void health_begin(struct supervisor *s)
{
    const struct vm_usage usage = vm_usage(s->vm);

    metering_update(s, &usage);
    s->health.cpu_before = usage.cpu_time;
    s->health.cpu_check_at = spec_number(s->spec, "cpu_time") ? 0 : NO_DEADLINE;
    if (!s->is_session)
        s->health.ask_at = clock_now() + PING_INTERVAL_MIN;
}

/* A VM that has died reports no usage, so the highest values seen are kept. */
void health_measure(struct supervisor *s)
{
    struct vm_usage *usage = &s->health.usage;

    if (!s->working)
        return;
    const struct vm_usage now = vm_usage(s->vm);
    usage->cpu_time = MAX(usage->cpu_time, now.cpu_time - s->health.cpu_before);
    usage->max_memory = MAX(usage->max_memory, now.max_memory);
    metering_update(s, &now);
}

/* For a run any frame is a sign of life. A session must answer each request for a sample. */
void health_note_frame(struct supervisor *s)
{
    const int64_t now = clock_now();

    if (s->is_session)
        return;
    s->health.answer_due = 0;
    s->health.ask_at = now + MIN(MAX(now - s->started_at, PING_INTERVAL_MIN), PING_INTERVAL_MAX);
}

int health_take_sample(struct supervisor *s, const struct frame *frame, struct error *err)
{
    struct health *health = &s->health;
    const int64_t now = clock_now();
    const int64_t cpu = vm_usage(s->vm).cpu_time;
    const double busy =
        (double)(cpu - health->cpu_at_sample) / (double)MAX(now - health->sampled_at, 1);
    struct guest_usage claim;

    if (!health->answer_due)
        return fail_protocol(err, "a frame is out of place");
    if (frame_copy(frame, &claim, sizeof(claim), err) < 0)
        return -1;
    health->samples[health->sample_count++ % SAMPLES_MAX] = (struct sample){
        .time = calendar_now(),
        .cpu_percent = MIN(MAX(100 * busy / s->vm_size.cpus, 0), 100),
        .usage = {MIN(claim.memory, s->vm_size.memory), MIN(claim.cache, s->vm_size.memory),
                  MIN(claim.disk, s->vm_size.disk)},
    };
    health->answer_due = 0;
    health->sampled_at = now;
    health->cpu_at_sample = cpu;
    health->ask_at = now + SAMPLE_INTERVAL;
    return 0;
}

static void ask(struct supervisor *s, int64_t now)
{
    struct health *health = &s->health;

    health_measure(s);
    health->answer_due = now + silence_limit(s);
    if (!health->sampled_at) {
        health->sampled_at = now;
        health->cpu_at_sample = vm_usage(s->vm).cpu_time;
    }
    /* A guest that sends without reading gets no more, so that the queue stays bounded. */
    if (!is_backlogged(s))
        link_put(&s->guest.control, s->is_session ? FRAME_USAGE : FRAME_PING, 0, NULL, 0);
}

/* The next check is at the earliest time at which the limit could have been reached. */
void health_check_cpu_time(struct supervisor *s)
{
    struct health *health = &s->health;
    const int64_t now = clock_now();

    if (!s->working || s->reason)
        return;
    if (now >= health->cpu_check_at) {
        health_measure(s);
        const int64_t left = spec_number(s->spec, "cpu_time") - health->usage.cpu_time;
        health->cpu_check_at =
            left <= 0 ? NO_DEADLINE : now + MAX(left / (s->vm_size.cpus + 1), CPU_CHECK_MIN);
        if (left <= 0 && s->is_session) {
            s->limit = LIMIT_CPU_TIME;
            supervisor_end(s, "cpu_time");
        } else if (left <= 0 && s->commands && !s->commands->agent.exited) {
            command_stop(s->commands, LIMIT_CPU_TIME);
        }
    }
    supervisor_wake_at(s, health->cpu_check_at);
}

int health_advance(struct supervisor *s, struct error *err)
{
    struct health *health = &s->health;
    const int64_t now = clock_now();
    /* Before and after a run's command, each copy has a timeout of its own. */
    const bool watched = s->is_session || !s->guest.confirmed || commands_are_running(s);

    if (!watched)
        return 0;
    if (health->answer_due && now >= health->answer_due)
        return fail_unresponsive(err);
    if (!health->answer_due && now >= health->ask_at)
        ask(s, now);
    supervisor_wake_at(s, health->answer_due ? health->answer_due : health->ask_at);
    return 0;
}

json_object *health_describe_samples(const struct health *health)
{
    const size_t count = MIN(health->sample_count, SAMPLES_MAX);
    json_object *list = json_new_array();

    for (size_t i = health->sample_count - count; i < health->sample_count; i++) {
        const struct sample *sample = &health->samples[i % SAMPLES_MAX];
        json_object *about = json_new_object();

        json_set_int(about, "time", sample->time);
        json_set(about, "cpu_percent", json_object_new_double(sample->cpu_percent));
        json_set_int(about, "memory", (int64_t)sample->usage.memory);
        json_set_int(about, "cache", (int64_t)sample->usage.cache);
        json_set_int(about, "disk", (int64_t)sample->usage.disk);
        json_append(list, about);
    }
    return list;
}
