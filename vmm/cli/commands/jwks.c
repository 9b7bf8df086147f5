/* mayfly jwks: prints the public keys that verify sandboxes' identity tokens. */
#include <unistd.h>

#include "vmm/base/paths.h"
#include "vmm/cli/actions.h"
#include "vmm/cli/command.h"
#include "vmm/egress/messages.h"

static const struct action action;

/* Executes the gateway program, which has the signing code. Each option that was given is passed on
 * by name, without its dashes. */
static int print_keys(const struct action_arguments *arguments, struct error *err)
{
    const char *argv[ACTION_OPTIONS_MAX + 3] = {GATEWAY_PROGRAM, "jwks"};
    char program[PATH_MAX];

    for (size_t i = 0, count = 2; i < ACTION_OPTIONS_MAX; i++) {
        if (arguments->values[i])
            argv[count++] = action.options[i].name;
    }
    if (paths_shipped(GATEWAY_PROGRAM, program, err) < 0)
        return -1;
    execv(program, (char *const *)argv);
    return fail_errno(err, "cannot run %s", program);
}

static const struct action action = {
    .description =
        "Prints the public keys that verify tasks' identity tokens, as a JSON Web Key Set.\n"
        "A key is made in the state folder if there is none. A key that has been replaced stays\n"
        "in the set for an hour.\n",
    .examples = "# Save it for a service that is to trust the tokens\n"
                "mayfly jwks >jwks.json\n"
                "# Publish the next key, and sign with it once services have the new set\n"
                "mayfly jwks --prepare >jwks.json\n"
                "mayfly jwks --rotate >jwks.json\n",
    .options = {{"prepare", NULL, "add the next key to the set, without signing with it yet"},
                {"rotate", NULL, "sign with the prepared key from now on, or else with a new one"},
                {"drop-old", NULL, "take replaced keys out of the set now, as after a leak"}},
    .run = print_keys,
};

static int jwks_main(int argc, char **argv, struct error *err)
{
    return action_run(&action, argv[0], argc, argv, err);
}

const struct command command_jwks = {"jwks", "print or rotate the keys of identity tokens",
                                     jwks_main};
