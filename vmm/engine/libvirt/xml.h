/* Builds a domain's XML: the qemu engine's machine, in libvirt's own elements where they exist. */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/engine/libvirt/request.h"

/* Fails with ERROR_BAD_USAGE for text that XML cannot hold. */
MUST_CHECK int xml_describe_domain(struct buffer *xml, const char *name,
                                   const struct libvirt_request *request, struct error *err);
