#include "vmm/supervisor/port_audit.h"

#include <stdio.h>
#include <string.h>

#include "vmm/supervisor/state.h"

#define SUMMARY_INTERVAL (60 * SECOND)
/* A summary names this many ports, and this many peers. It counts the rest under OTHERS. */
#define NAMED_MAX 16
#define OTHERS "others"

static void count_under(json_object **counts, const char *name)
{
    if (!*counts)
        *counts = json_new_object();
    if (!spec_number(*counts, name) && json_object_object_length(*counts) >= NAMED_MAX)
        name = OTHERS;
    json_set_int(*counts, name, spec_number(*counts, name) + 1);
}

static void begin_summary(struct port_audit *audit)
{
    if (!audit->due_at)
        audit->due_at = clock_now() + SUMMARY_INTERVAL;
}

static int record_if_first(struct supervisor *s, uint16_t port, const char *peer,
                           enum port_outcome outcome, struct error *err)
{
    uint16_t *recorded = s->ports.audit.recorded[outcome];
    size_t at = 0;

    while (at < PORT_RECORDS_MAX && recorded[at] && recorded[at] != port)
        at++;
    if (at == PORT_RECORDS_MAX || recorded[at])
        return 0;
    json_object *details = json_new_object();
    json_set_int(details, "port", port);
    json_set_text(details, "peer", peer);
    json_set_text(details, "verdict", outcome == PORT_CONNECTED ? "allow" : "deny");
    if (recorder_record(&s->recorder, "port", details, err) < 0)
        return -1;
    recorded[at] = port;
    return 0;
}

int port_audit_note(struct supervisor *s, uint16_t port, const char *peer,
                    enum port_outcome outcome, struct error *err)
{
    struct port_audit *audit = &s->ports.audit;
    char number[8];

    if (outcome != PORT_REFUSED && record_if_first(s, port, peer, outcome, err) < 0)
        return -1;
    snprintf(number, sizeof(number), "%u", port);
    begin_summary(audit);
    audit->counts[outcome]++;
    count_under(&audit->ports, number);
    count_under(&audit->peers, peer);
    return 0;
}

void port_audit_add_bytes(struct port_audit *audit, uint64_t to_guest, uint64_t from_guest)
{
    if (to_guest || from_guest)
        begin_summary(audit);
    audit->bytes[0] += to_guest;
    audit->bytes[1] += from_guest;
}

int port_audit_advance(struct supervisor *s, bool now, struct error *err)
{
    struct port_audit *audit = &s->ports.audit;

    if (!audit->due_at)
        return 0;
    if (!now && clock_now() < audit->due_at) {
        supervisor_wake_at(s, audit->due_at);
        return 0;
    }
    json_object *details = json_new_object();
    json_set_int(details, "connections", (int64_t)audit->counts[PORT_CONNECTED]);
    json_set_int(details, "denied", (int64_t)audit->counts[PORT_DENIED]);
    json_set_int(details, "refused", (int64_t)audit->counts[PORT_REFUSED]);
    json_set_int(details, "bytes_in", (int64_t)audit->bytes[0]);
    json_set_int(details, "bytes_out", (int64_t)audit->bytes[1]);
    json_set(details, "ports", audit->ports ? TAKE(audit->ports) : json_new_object());
    json_set(details, "peers", audit->peers ? TAKE(audit->peers) : json_new_object());
    audit->due_at = 0;
    memset(audit->counts, 0, sizeof(audit->counts));
    memset(audit->bytes, 0, sizeof(audit->bytes));
    return recorder_record(&s->recorder, "port_traffic", details, err);
}
