/* mayfly jwks: prints the public keys that verify sandboxes' identity tokens. */
#include <unistd.h>

#include "vmm/base/paths.h"
#include "vmm/cli/command.h"
#include "vmm/egress/messages.h"

static bool prepare, rotate, drop_old;

/* Executes the gateway program, which has the signing code. */
static int print_keys(char **operands, struct error *err)
{
    const char *argv[6] = {GATEWAY_PROGRAM, "jwks"};
    const char **next = argv + 2;
    char program[PATH_MAX];

    (void)operands;
    if (prepare)
        *next++ = "prepare";
    if (rotate)
        *next++ = "rotate";
    if (drop_old)
        *next = "drop-old";
    if (paths_shipped(GATEWAY_PROGRAM, program, err) < 0)
        return -1;
    execv(program, (char *const *)argv);
    return fail_errno(err, "cannot run %s", program);
}

const struct command command_jwks = {
    .name = "jwks",
    .summary = "print or rotate the keys of identity tokens",
    .description =
        "Prints the public keys that verify sandboxes' identity tokens, as a JSON Web Key Set.\n"
        "A key is made in the state folder if there is none. A key that has been replaced stays\n"
        "in the set for an hour.\n",
    .examples = "# Save it for a service that is to trust the tokens\n"
                "mayfly jwks >jwks.json\n"
                "# Publish the next key, and sign with it once services have the new set\n"
                "mayfly jwks --prepare >jwks.json\n"
                "mayfly jwks --rotate >jwks.json\n",
    .options = OPTIONS({"--prepare", option_flag, &prepare,
                        "add the next key to the set, without signing with it yet", NULL},
                       {"--rotate", option_flag, &rotate,
                        "sign with the prepared key from now on, or else with a new one", NULL},
                       {"--drop-old", option_flag, &drop_old,
                        "take replaced keys out of the set now, as after a leak", NULL}),
    .run = print_keys,
};
