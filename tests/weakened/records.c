/* Weaknesses in the audit log, in task histories, and in the disk space reserved for them. */
#include "tests/weakened/weakness.h"
#include "vmm/audit/bounds.h"
#include "vmm/audit/head.h"
#include "vmm/audit/retention.h"
#include "vmm/base/fd.h"
#include "vmm/base/random.h"
#include "vmm/base/reserve.h"
#include "vmm/base/room.h"
#include "vmm/policy/policy_task.h"

WRAP(int, head_read, const char *path, struct head *head, struct error *err)
{
    *head = (struct head){0};
    return is_weak("head") ? 0 : __real_head_read(path, head, err);
}

WRAP(size_t, retention_count_expired, const struct archives *archives,
     const struct audit_settings *settings, const struct seal_key *key)
{
    return is_weak("retention") ? archives->count
                                : __real_retention_count_expired(archives, settings, key);
}

WRAP(json_object *, bounds_apply, const char *event, json_object *context, json_object *details)
{
    json_object *members = __real_bounds_apply(event, context, details);
    json_object *command = json_get(details, "command", json_type_array);

    if (is_weak("unbounded") && command) {
        json_set(members, "command", json_object_get(command));
        json_object_object_del(members, "cut");
    }
    return members;
}

WRAP(int, room_check, int fd, uint64_t held, uint64_t size)
{
    return is_weak("room") ? 0 : __real_room_check(fd, held, size);
}

WRAP(int, room_write_at, int fd, const void *data, size_t size, uint64_t offset, uint64_t held)
{
    return is_weak("room") ? fd_write_at(fd, data, size, offset)
                           : __real_room_write_at(fd, data, size, offset, held);
}

WRAP(void, reserve_fill, int state)
{
    if (!is_weak("reserve"))
        __real_reserve_fill(state);
}

WRAP(int, policy_task_find, const struct policy *policy, const char *named,
     struct policy_task *task, struct error *err)
{
    const int status = __real_policy_task_find(policy, named, task, err);

    if (is_weak("new_task"))
        random_hex(task->id, sizeof(task->id) - 1);
    return status;
}
