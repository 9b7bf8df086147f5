#include "vmm/cli/audit_options.h"

static struct {
    const char *policy, *log, *key_file;
} given;

const struct option_row audit_options[] = {
    {"--policy FILE", option_once, &given.policy, "take the log, key and retention from a policy",
     "$MAYFLY_POLICY"},
    {"--audit FILE", option_once, &given.log,
     "the log, if it is not given as an argument ($MAYFLY_AUDIT)", NULL},
    {"--audit-key FILE", option_once, &given.key_file, "the key of a keyed log",
     "$MAYFLY_AUDIT_KEY_FILE"},
    {0},
};

int audit_options_find_log(const char *operand, struct policy **policy,
                           struct audit_settings *settings, struct error *err)
{
    *settings = (struct audit_settings){operand ? operand : given.log, .key_file = given.key_file};
    if (operand && given.log)
        return fail(err, ERROR_BAD_USAGE, "name the log once: with --audit, or as an argument");
    if (!settings->path)
        settings->path = option_from_environment("MAYFLY_AUDIT");
    if (!given.policy)
        return 0;
    *policy = policy_load(given.policy, err);
    if (!*policy)
        return -1;
    policy_complete_audit(*policy, settings);
    return 0;
}
