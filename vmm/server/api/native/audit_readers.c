#include "vmm/server/api/native/audit_readers.h"

#include "vmm/base/clock.h"
#include "vmm/base/thread.h"
#include "vmm/sandbox/spec.h"

/* Rate limit (GCRA): each read adds AUDIT_SHARE times its length to "paid_until", and the key is
 * refused while that is over CREDIT ahead of now. */
#define CREDIT (10 * SECOND)
#define FORGOTTEN_AFTER (600 * SECOND)
#define SAVED_MAX 8

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* By key id: {paid_until, saved}. The first is a clock_now() time. */
static json_object *readers;

/* The caller holds the lock. "paid_until" is then no earlier than now. */
static json_object *find_reader(const char *key_id)
{
    const int64_t now = clock_now();

    readers = readers ? readers : json_new_object();
    json_object_object_foreach (readers, id, each) {
        if (spec_number(each, "paid_until") + FORGOTTEN_AFTER < now)
            json_object_object_del(readers, id);
    }
    if (!spec_part(readers, key_id)) {
        json_set(readers, key_id, json_new_object());
        json_set(spec_part(readers, key_id), "saved", json_new_object());
    }
    json_object *reader = spec_part(readers, key_id);
    json_set_int(reader, "paid_until", MAX(spec_number(reader, "paid_until"), now));
    return reader;
}

static void add_cost(json_object *reader, int64_t span)
{
    json_set_int(reader, "paid_until",
                 MAX(spec_number(reader, "paid_until") + AUDIT_SHARE * span, clock_now()));
}

int64_t audit_readers_charge(const char *key_id, int64_t span)
{
    HOLD(&lock);
    json_object *reader = find_reader(key_id);
    const int64_t wait = spec_number(reader, "paid_until") - clock_now() - CREDIT;

    if (wait <= 0)
        add_cost(reader, span);
    return MAX(wait, 0);
}

void audit_readers_adjust(const char *key_id, int64_t span)
{
    HOLD(&lock);

    add_cost(find_reader(key_id), span);
}

/* An object keeps its members in the order in which they were added. */
void audit_readers_save(const char *key_id, const char *name, json_object *state)
{
    HOLD(&lock);
    json_object *saved = spec_part(find_reader(key_id), "saved");

    json_set(saved, name, state);
    json_object_object_foreach (saved, oldest, value) {
        (void)value;
        if (json_object_object_length(saved) > SAVED_MAX)
            json_object_object_del(saved, oldest);
    }
}

json_object *audit_readers_take(const char *key_id, const char *name)
{
    HOLD(&lock);
    json_object *saved = spec_part(find_reader(key_id), "saved");
    json_object *state = json_object_get(spec_part(saved, name));

    json_object_object_del(saved, name);
    return state;
}
