/* mayfly image build: a command's changes to an image, kept as a new image. */
#pragma once

#include "vmm/base/error.h"

/* As a command's main(); argv[0] is "build". */
int image_build_main(int argc, char **argv, struct error *err);
