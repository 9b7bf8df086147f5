/* The KVM ioctls that differ by architecture. */
#pragma once

/* clang-format off */
#define INTERRUPT_RULES ALLOW_IF(ioctl, ARG_IS(1, KVM_SIGNAL_MSI))

#define GET_STATE_RULES                                                                            \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_GET_MP_STATE)),                                                  \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_GET_CPUID2)),                                                    \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_GET_REGS)),                                                      \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_GET_SREGS)),                                                     \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_GET_XSAVE)),                                                     \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_GET_XCRS)),                                                      \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_GET_DEBUGREGS)),                                                 \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_GET_LAPIC)),                                                     \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_GET_MSRS)),                                                      \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_GET_VCPU_EVENTS)),                                               \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_GET_TSC_KHZ)),                                                   \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_GET_CLOCK))

#define SET_STATE_RULES                                                                            \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_SET_MP_STATE)),                                                  \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_SET_REGS)),                                                      \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_SET_SREGS)),                                                     \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_SET_XSAVE)),                                                     \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_SET_XCRS)),                                                      \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_SET_DEBUGREGS)),                                                 \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_SET_LAPIC)),                                                     \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_SET_MSRS)),                                                      \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_SET_VCPU_EVENTS)),                                               \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_SET_TSC_KHZ)),                                                   \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_SET_CLOCK))
/* clang-format on */

/* The ioctl that defines a vCPU's features. No filter allows it. */
#define IDENTITY_REQUEST KVM_SET_CPUID2
