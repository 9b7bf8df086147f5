#include "vmm/egress/proxy/authority.h"

#include <openssl/pem.h>
#include <openssl/x509v3.h>
#include <stdio.h>
#include <sys/random.h>

#include "vmm/base/random.h"
#include "vmm/egress/address.h"
#include "vmm/egress/host.h"
#include "vmm/protocol/relay.h"

#define DAY (24L * 60 * 60)
/* Clients refuse certificates valid for over 398 days. The keys end with the sandbox anyway. */
#define VALIDITY (390 * DAY)

struct extension {
    int nid;
    const char *value;
};

static EVP_PKEY *root_key;
static EVP_PKEY *server_key;
static X509 *root;

/* Strict verifiers want both key identifiers. */
static bool add_extensions(X509 *certificate, X509 *issuer, const struct extension *extensions)
{
    const struct extension all[] = {extensions[0],
                                    extensions[1],
                                    {NID_subject_key_identifier, "hash"},
                                    {NID_authority_key_identifier, "keyid:always"}};
    X509V3_CTX context = {0};
    bool added = true;

    X509V3_set_ctx(&context, issuer, certificate, NULL, NULL, 0);
    for (size_t i = 0; added && i < ARRAY_LEN(all); i++) {
        X509_EXTENSION *extension = X509V3_EXT_conf_nid(NULL, &context, all[i].nid, all[i].value);
        added = extension && X509_add_ext(certificate, extension, -1);
        X509_EXTENSION_free(extension);
    }
    return added;
}

/* Issues a certificate. The first is the root, and is self-signed. */
static X509 *issue(const char *name, EVP_PKEY *key, const struct extension extensions[2])
{
    X509 *made = X509_new();
    X509 *issuer = root ? root : made;
    uint64_t serial;

    if (made && getrandom(&serial, sizeof(serial), 0) == sizeof(serial) &&
        X509_set_version(made, X509_VERSION_3) &&
        ASN1_INTEGER_set_uint64(X509_get_serialNumber(made), serial | 1) &&
        X509_gmtime_adj(X509_getm_notBefore(made), -DAY) &&
        X509_gmtime_adj(X509_getm_notAfter(made), VALIDITY) &&
        X509_NAME_add_entry_by_NID(X509_get_subject_name(made), NID_commonName, MBSTRING_ASC,
                                   (const unsigned char *)name, -1, -1, 0) &&
        X509_set_issuer_name(made, X509_get_subject_name(issuer)) && X509_set_pubkey(made, key) &&
        add_extensions(made, issuer, extensions) && X509_sign(made, root_key, EVP_sha256()))
        return made;
    X509_free(made);
    return NULL;
}

int authority_create(struct buffer *certificate, struct error *err)
{
    static const struct extension extensions[] = {
        {NID_basic_constraints, "critical,CA:TRUE,pathlen:0"},
        {NID_key_usage, "critical,keyCertSign,cRLSign"}};
    char name[64] = RELAY_CA_NAME;
    char *text;

    random_hex(name + strlen(name), 16);
    root_key = EVP_EC_gen("P-256");
    server_key = EVP_EC_gen("P-256");
    root = root_key && server_key ? issue(name, root_key, extensions) : NULL;
    BIO *sink = BIO_new(BIO_s_mem());
    const long size =
        root && sink && PEM_write_bio_X509(sink, root) ? BIO_get_mem_data(sink, &text) : 0;
    if (size > 0)
        buffer_append(certificate, text, (size_t)size);
    BIO_free(sink);
    return size > 0 ? 0 : fail(err, ERROR_HOST_ERROR, "cannot make the sandbox's CA");
}

static bool certify(SSL *tls, const char *host, const char *other_names)
{
    struct in6_addr address;
    char subject[HOST_SIZE + 64];

    snprintf(subject, sizeof(subject), "%s:%s%s", address_parse(host, &address) ? "IP" : "DNS",
             host, other_names);
    const struct extension extensions[] = {{NID_subject_alt_name, subject},
                                           {NID_ext_key_usage, "serverAuth"}};
    X509 *certificate = issue("mayfly broker", server_key, extensions);
    const bool used = certificate && SSL_use_cert_and_key(tls, certificate, server_key, NULL, 1);
    X509_free(certificate);
    return used;
}

bool authority_certify(SSL *tls, const char *host)
{
    return certify(tls, host, "");
}

bool authority_certify_local(SSL *tls, const char *host)
{
    return certify(tls, host, ",DNS:localhost,IP:127.0.0.1,IP:::1");
}
