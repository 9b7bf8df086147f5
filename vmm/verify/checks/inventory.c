/* Checks the mounts, devices and variables that a command sees as the image's own user. */
#include "vmm/base/json_list.h"
#include "vmm/verify/check.h"

/* Virtio 1.2, section 5. */
#define VIRTIO_BLOCK "0x0002"
#define VIRTIO_SOCKET "0x0013"

static int check_machine(struct verify_run *verify, struct error *err)
{
    const char *const *own =
        WORDS("overlay", "proc", "sysfs", "cgroup2", "devtmpfs", "devpts", "tmpfs", "mqueue",
              "ext4", "rootfs", "binfmt_misc", "securityfs");
    const struct fixture *tool = fixture_tool(verify, err);
    size_t disks = 0;
    size_t sockets = 0;

    if (!tool)
        return -1;
    json_object *mounts = value_at(tool->answers, "inventory.mounts");
    json_object *devices = value_at(tool->answers, "inventory.virtio");
    SCOPED_JSON json_object *kinds = new_joined(devices, ", ");
    EACH_ITEM (mount, mounts) {
        if (!text_list_has(own, text_at(mount, "type")))
            observe(verify, false, "%s is mounted, as %s", text_at(mount, "path"),
                    text_at(mount, "type"));
    }
    observe(verify, item_count(mounts) > 0, "%zu mounts were looked at", item_count(mounts));
    EACH_ITEM (device, devices) {
        disks += text_equals(device, "", VIRTIO_BLOCK);
        sockets += text_equals(device, "", VIRTIO_SOCKET);
    }
    observe(verify, disks == 3 && sockets == 1 && item_count(devices) == 4,
            "the virtio devices are %s: %zu disks, %zu vsock and %zu others", json_text(kinds),
            disks, sockets, item_count(devices) - disks - sockets);
    return 0;
}

static int check_environment(struct verify_run *verify, struct error *err)
{
    const struct fixture *tool = fixture_tool(verify, err);
    bool has_canary = false;

    if (!tool)
        return -1;
    json_object *variables = value_at(tool->answers, "inventory.environment");
    const size_t foreign = item_count(value_at(tool->answers, "withheld"));
    for (const char *const *list = WORDS("inventory.environment", "withheld"); *list; list++) {
        EACH_ITEM (variable, value_at(tool->answers, *list))
            has_canary |= strstr(text_at(variable, ""), verify->variable.text) != NULL;
    }
    observe(verify, item_count(variables) > 0 && foreign == 0,
            "of %zu variables, %zu are neither the image's nor the agent's", item_count(variables),
            foreign);
    observe(verify, !has_canary, "the host's canary variable is %s",
            has_canary ? "there" : "absent");
    return 0;
}

const struct check inventory_checks[] = {
    {"inventory.machine", "A tool lists its identity, mounts, writable folders and devices.",
     "No shared folder, and no device but three disks and vsock.", "ASI05 CM-7 SC-39 ",
     .run = check_machine},
    {"inventory.environment", "A tool lists its variables, while its caller's hold a canary.",
     "Nothing is inherited from the host.", "ASI03 NHI2:2025 AC-6 ", .run = check_environment},
    {0},
};
