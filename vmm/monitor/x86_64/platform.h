/* The little of a PC that the guest has, beside its virtio devices. */
#pragma once

#include "vmm/monitor/x86_64/ioapic.h"

struct platform {
    struct ioapic ioapic;
    uint8_t pic_mask;
    uint8_t serial_line_control;
};

/* Snapshots copy it while no vCPU runs. */
extern struct platform platform;

/* Whether the host can run a guest's TSC at another rate. It is set only for a snapshot. */
extern bool platform_scales_tsc;
