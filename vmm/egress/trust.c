#include "vmm/egress/trust.h"

#include <string.h>
#include <unistd.h>

#include "vmm/egress/plan.h"

#define CA_FILE_MAX (4 * MIB)
#define PEM_BEGIN "-----BEGIN CERTIFICATE-----"
#define PEM_END "-----END CERTIFICATE-----"

/* Copies only the certificates, since such a file may hold a private key too. */
static int append_certificates(struct buffer *out, const char *path, struct error *err)
{
    SCOPED_BUFFER struct buffer file = {0};
    const size_t before = out->size;

    if (buffer_read_file(&file, path, CA_FILE_MAX, err) < 0)
        return -1;
    const char *end = file.data ? file.data : "";
    for (const char *begin; (begin = strstr(end, PEM_BEGIN));) {
        end = strstr(begin + strlen(PEM_BEGIN), "-----");
        if (!end || strncmp(end, PEM_END, strlen(PEM_END)) != 0)
            return fail(err, ERROR_BAD_CERTIFICATE, "a certificate in %s is cut short", path);
        buffer_printf(out, "%.*s" PEM_END "\n", (int)(end - begin), begin);
    }
    return out->size > before
               ? 0
               : fail(err, ERROR_BAD_CERTIFICATE, "%s holds no PEM certificate", path);
}

static int append_default_roots(struct buffer *out, json_object *plan, struct error *err)
{
    static const char *const bundles[] = {"/etc/ssl/certs/ca-certificates.crt",
                                          "/etc/pki/tls/certs/ca-bundle.crt",
                                          "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"};
    const char *extra = json_get_text(json_get(plan, "private", json_type_object), "ca_file");
    const char *named = getenv("SSL_CERT_FILE");

    if (extra && append_certificates(out, extra, err) < 0)
        return -1;
    if (named && *named)
        return append_certificates(out, named, err) < 0 ? fail_within(err, "SSL_CERT_FILE") : 0;
    for (size_t i = 0; i < ARRAY_LEN(bundles); i++) {
        if (access(bundles[i], R_OK) == 0)
            return append_certificates(out, bundles[i], err);
    }
    return 0;
}

static const char *trust_key(json_object *rule)
{
    const char *path = json_get_text(rule, "ca_file");

    return path ? path : "";
}

int trust_gather(json_object *plan, struct error *err)
{
    json_object *trust = json_new_object();
    json_object *rule;

    json_set(plan, "trust", trust);
    for (size_t i = 0; (rule = plan_rule(plan, i)); i++) {
        SCOPED_BUFFER struct buffer text = {0};
        const char *key = trust_key(rule);

        if (json_get_text(trust, key))
            continue;
        if ((*key ? append_certificates(&text, key, err) : append_default_roots(&text, plan, err)) <
            0)
            return -1;
        json_set_text(trust, key, text.data ? text.data : "");
    }
    return 0;
}

void trust_append_for_guest(json_object *plan, struct buffer *bundle)
{
    json_object *trust = json_get(plan, "trust", json_type_object);
    SCOPED_JSON json_object *added = json_new_object();
    json_object *rule;

    for (size_t i = 0; (rule = plan_rule(plan, i)); i++) {
        const char *key = trust_key(rule);

        if (rule_inspects(rule) || json_get_flag(added, key))
            continue;
        json_set_flag(added, key, true);
        buffer_printf(bundle, "%s", json_get_text(trust, key));
    }
}
