/* A domain's description: the qemu engine's machine, in libvirt's words where it has them. */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/engine/libvirt/request.h"

/* Fails with ERROR_BAD_USAGE for text that XML cannot hold. */
MUST_CHECK int xml_describe_domain(struct buffer *xml, const char *name,
                                   const struct libvirt_request *request, struct error *err);
