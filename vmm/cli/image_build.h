/* mayfly image build. */
#pragma once

#include "vmm/base/options.h"

extern const struct command image_build_action;
