/* The options that `mayfly image` and its subcommands take. */
#pragma once

#include "vmm/image/import.h"

/* Values for getopt_long(). They are bits, so that a subcommand can name the ones that it takes. */
enum image_option {
    IMAGE_OPTION_HELP = 1 << 16,
    IMAGE_OPTION_JSON = 1 << 17,
    IMAGE_OPTION_QUIET = 1 << 18,
    IMAGE_OPTION_SELECT = 1 << 19,
    IMAGE_OPTION_MAX_SIZE = 1 << 20,
    IMAGE_OPTION_PLAIN_HTTP = 1 << 21,
    IMAGE_OPTION_SETTING = 1 << 22, /* every --set-... */
};

struct image_arguments {
    struct image_options options;
    bool help;
    bool json;
    bool quiet;
};
struct image_arguments image_arguments_new(void);
void image_arguments_destroy(struct image_arguments *arguments);

/* Applies one option, named without its dashes. The error does not repeat the name. */
MUST_CHECK int image_arguments_take(struct image_arguments *arguments, const char *name,
                                    const char *value, struct error *err);

/* Prints the section of --help for the options among `allowed`. */
void image_options_print(int allowed);

/* Parses the options in `allowed`, which may come before or after operands. Reorders argv, and
 * returns the index of the first operand. `command` is the words after "mayfly". */
MUST_CHECK int image_arguments_parse(struct image_arguments *arguments, int allowed,
                                     const char *command, int argc, char **argv, struct error *err);
