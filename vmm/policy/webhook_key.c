#include "vmm/policy/webhook_key.h"

#include <string.h>

#include "vmm/base/base64.h"
#include "vmm/base/pasted.h"

#define PREFIX "whsec_"

int webhook_key_read(const struct webhook_rule *rule, struct buffer *key, struct error *err)
{
    const char *name = rule->secret_from_env;
    const char *value = getenv(name);
    size_t size = value ? strlen(value) : 0;
    const char *secret = pasted_trim(value ? value : "", &size);

    if (size == 0)
        return fail(err, ERROR_BAD_POLICY, "$%s, which signs webhooks to %s, is not set", name,
                    rule->host);
    /* Standard Webhooks' libraries decode a secret with no prefix too, and other code would take it
     * as it is. So the prefix is required, since either guess could be wrong. */
    if (strncmp(secret, PREFIX, strlen(PREFIX)) != 0)
        return fail(err, ERROR_BAD_POLICY,
                    "$%s, which signs webhooks to %s, must be " PREFIX " and the key in base64, as "
                    "Standard Webhooks' libraries expect: to keep its bytes as the key, set it to "
                    "\"" PREFIX "$(printf %%s \"$%s\" | base64 -w0)\"",
                    name, rule->host, name);
    secret += strlen(PREFIX);
    size -= strlen(PREFIX);
    /* Those libraries drop or refuse the two digits of URL-safe base64. */
    if (strpbrk(secret, "-_") || base64_decode(key, secret, size, err) < 0 || key->size == 0)
        return fail(err, ERROR_BAD_POLICY,
                    "$%s, which signs webhooks to %s, must have standard base64 after " PREFIX
                    ", with '+' and '/' in place of '-' and '_': to make a new one, use "
                    "\"" PREFIX "$(head -c 32 /dev/urandom | base64)\"",
                    name, rule->host);
    return 0;
}

static int check_key(const struct webhook_rule *rule, struct error *err)
{
    SCOPED_BUFFER struct buffer key = {0};

    return webhook_key_read(rule, &key, err);
}

int webhook_keys_check(const struct policy *policy, struct error *err)
{
    for (const struct webhook_rule *rule = policy->webhooks; rule; rule = rule->next) {
        if (check_key(rule, err) < 0)
            return -1;
    }
    return 0;
}

bool webhook_keys_are_sound(const struct policy *policy, struct faults *faults)
{
    const size_t errors = faults->errors;
    const char *file = faults->file;
    struct error err;

    for (const struct webhook_rule *rule = policy->webhooks; rule; rule = rule->next) {
        const char *value = getenv(rule->secret_from_env);
        faults->file = rule->origin.file;
        if (value && *value && check_key(rule, &err) < 0)
            faults_add(faults, rule->origin.line, "%s", err.message);
    }
    faults->file = file;
    return faults->errors == errors;
}
