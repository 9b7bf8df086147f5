/* mayfly jwks: prints the public keys that verify sandboxes' identity tokens. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/buffer.h"
#include "vmm/base/json_list.h"
#include "vmm/base/paths.h"
#include "vmm/cli/command.h"
#include "vmm/egress/messages.h"

static bool prepare, rotate, drop_old;
static const char *issuer;

static json_object *list_of(const char *text)
{
    return json_new_text_array((const char *const[]){text, NULL});
}

/* Clouds find the keys through this document of OpenID Connect Discovery 1.0. */
static int print_discovery(struct error *err)
{
    SCOPED_JSON json_object *document = json_new_object();
    SCOPED_BUFFER struct buffer keys = {0};

    if (prepare || rotate || drop_old)
        return fail(err, ERROR_BAD_USAGE,
                    "--discovery changes no key, so it takes no other option");
    if (strncmp(issuer, "https://", strlen("https://")) != 0 || strpbrk(issuer, "?# "))
        return fail(err, ERROR_BAD_USAGE,
                    "--discovery takes the policy's network.issuer: an https:// URL with no query");
    buffer_printf(&keys, "%s%sjwks.json", issuer, issuer[strlen(issuer) - 1] == '/' ? "" : "/");
    json_set_text(document, "issuer", issuer);
    json_set_text(document, "jwks_uri", keys.data);
    json_set(document, "response_types_supported", list_of("id_token"));
    json_set(document, "subject_types_supported", list_of("public"));
    json_set(document, "id_token_signing_alg_values_supported", list_of("RS256"));
    if (puts(json_format(document, true, NULL)) < 0 || fflush(stdout))
        return fail_errno(err, "cannot print the document");
    return 0;
}

/* Executes the gateway program, which has the signing code. */
static int print_keys(char **operands, struct error *err)
{
    const char *argv[6] = {GATEWAY_PROGRAM, "jwks"};
    const char **next = argv + 2;
    char program[PATH_MAX];

    (void)operands;
    if (issuer)
        return print_discovery(err);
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
                        "take replaced keys out of the set now, as after a leak", NULL},
                       {"--discovery ISSUER", option_text, &issuer,
                        "print the OpenID discovery document for the URL ISSUER instead", NULL}),
    .run = print_keys,
};
