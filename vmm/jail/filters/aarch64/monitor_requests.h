/* The KVM ioctls that differ by architecture. A filter cannot see which register an ioctl names. */
#pragma once

/* clang-format off */
#define INTERRUPT_RULES ALLOW_IF(ioctl, ARG_IS(1, KVM_IRQ_LINE))

#define GET_STATE_RULES                                                                            \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_GET_MP_STATE)),                                                  \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_GET_ONE_REG)),                                                   \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_GET_DEVICE_ATTR))

#define SET_STATE_RULES                                                                            \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_SET_MP_STATE)),                                                  \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_SET_ONE_REG)),                                                   \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_SET_DEVICE_ATTR))
/* clang-format on */

/* The ioctl that defines a vCPU's features. No filter allows it. */
#define IDENTITY_REQUEST KVM_ARM_VCPU_INIT
