/* Tells a Dockerfile's build context from a root file system, since both are trees of files. */
#pragma once

#include "vmm/image/convert/rootfs.h"

/* Fails if the tree has a build file at its top, and neither a shell nor an os-release file. */
MUST_CHECK int build_context_refuse(struct rootfs *tree, struct error *err);
