/* mayfly image build, for a Dockerfile or a recipe. */
#pragma once

#include "vmm/cli/run_options.h"

struct build_file_options {
    const char *file;
    const char *recipe;
    const char *target;
    const char *progress;
    struct word_list arguments;
    bool no_cache;
};

/* Builds the image that the first operand names, and reports. Returns the exit status. */
int image_build_file(struct run_options *options, const struct build_file_options *own);
