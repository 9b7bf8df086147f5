/* The options that the actions of `mayfly image` share. */
#pragma once

#include "vmm/base/options.h"
#include "vmm/image/import.h"

struct image_arguments {
    struct image_options options;
    bool json;
    bool quiet;
};
/* What the options set. */
extern struct image_arguments image_arguments;

/* Every --set-... option. */
extern const struct option_row image_setting_options[];
option_reader image_read_quiet;
