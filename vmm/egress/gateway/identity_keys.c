#include "vmm/egress/gateway/identity_keys.h"

#include <errno.h>
#include <fcntl.h>
#include <openssl/core_names.h>
#include <openssl/pem.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/base64.h"
#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/lock.h"
#include "vmm/base/paths.h"
#include "vmm/base/sha256.h"

#define KEY_FILE "key.pem"
#define NEXT_FILE "next.pem"
#define PUBLIC_FILE "public.json"
#define TEMPORARY_FILE "new"
#define KEY_BITS 2048
#define PUBLIC_FILE_MAX MIB
/* How long a replaced key is published: far longer than its tokens last, to allow for clock skew.
 */
#define OVERLAP_SECONDS 3600
#define OLD_KEYS_MAX 64

/* The identity/ folder, locked while this is open. */
struct key_store {
    int folder;
    int lock;
    struct identity_key signing;
    json_object *old; /* [{"key": a public key, "until": seconds since 1970}], newest first */
};
#define KEY_STORE_NONE ((struct key_store){.folder = -1, .lock = -1})

void identity_key_free(struct identity_key *key)
{
    EVP_PKEY_free(TAKE(key->private));
    json_release(&key->public);
}

static void store_close(struct key_store *store)
{
    identity_key_free(&store->signing);
    json_release(&store->old);
    fd_close(&store->lock);
    fd_close(&store->folder);
}

static int rename_file(int folder, const char *from, const char *to, struct error *err)
{
    if (renameat(folder, from, folder, to) < 0)
        return fail_errno(err, "cannot replace identity/%s in the state folder", to);
    return 0;
}

static int write_file(int folder, const char *name, const char *data, size_t size,
                      struct error *err)
{
    SCOPED_FD int file =
        openat(folder, TEMPORARY_FILE, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);

    if (file < 0 || fd_write_all(file, data, size) < 0 || fsync(file) < 0)
        return fail_errno(err, "cannot write identity/%s in the state folder", name);
    return rename_file(folder, TEMPORARY_FILE, name, err);
}

static bool is_absent(int folder, const char *name)
{
    return faccessat(folder, name, F_OK, 0) < 0 && errno == ENOENT;
}

static int make_key_if_absent(int folder, const char *name, struct error *err)
{
    if (!is_absent(folder, name))
        return 0;
    SCOPED_IDENTITY_KEY struct identity_key key = {.private = EVP_RSA_gen(KEY_BITS)};
    BIO *sink = BIO_new(BIO_s_mem());
    char *text = NULL;
    const bool made = sink && key.private &&
                      PEM_write_bio_PrivateKey(sink, key.private, NULL, NULL, 0, NULL, NULL);
    const long size = made ? BIO_get_mem_data(sink, &text) : 0;
    const int status = made ? write_file(folder, name, text, (size_t)size, err)
                            : fail(err, ERROR_HOST_ERROR, "cannot make an identity key");

    BIO_free(sink);
    return status;
}

static int append_parameter(struct buffer *out, const EVP_PKEY *key, const char *name,
                            struct error *err)
{
    unsigned char bytes[IDENTITY_KEY_BYTES_MAX];
    BIGNUM *number = NULL;
    const bool fits = EVP_PKEY_get_bn_param(key, name, &number) && BN_num_bytes(number) > 0 &&
                      BN_num_bytes(number) <= IDENTITY_KEY_BYTES_MAX;
    const int size = fits ? BN_bn2bin(number, bytes) : 0;

    BN_free(number);
    if (!fits)
        return fail(err, ERROR_HOST_ERROR, "cannot read the identity key");
    base64url_append(out, bytes, (size_t)size);
    return 0;
}

static int describe_public_half(struct identity_key *key, struct error *err)
{
    SCOPED_BUFFER struct buffer modulus = {0};
    SCOPED_BUFFER struct buffer exponent = {0};
    SCOPED_BUFFER struct buffer canonical = {0};
    SCOPED_BUFFER struct buffer id = {0};

    if (append_parameter(&modulus, key->private, OSSL_PKEY_PARAM_RSA_N, err) < 0 ||
        append_parameter(&exponent, key->private, OSSL_PKEY_PARAM_RSA_E, err) < 0)
        return -1;
    buffer_printf(&canonical, "{\"e\":\"%s\",\"kty\":\"RSA\",\"n\":\"%s\"}", exponent.data,
                  modulus.data);
    /* The id is the key's thumbprint (RFC 7638). */
    const struct sha256_digest thumbprint = sha256_of(canonical.data, canonical.size);
    base64url_append(&id, thumbprint.bytes, sizeof(thumbprint.bytes));
    key->public = json_new_object();
    json_set_text(key->public, "alg", "RS256");
    json_set_text(key->public, "kid", id.data);
    json_set_text(key->public, "kty", "RSA");
    json_set_text(key->public, "use", "sig");
    json_set_text(key->public, "n", modulus.data);
    json_set_text(key->public, "e", exponent.data);
    return 0;
}

static int read_key(int folder, const char *name, struct identity_key *key, struct error *err)
{
    SCOPED_FD int file = openat(folder, name, O_RDONLY | O_CLOEXEC);

    identity_key_free(key);
    if (file < 0)
        return fail_errno(err, "cannot open identity/%s in the state folder", name);
    BIO *source = BIO_new_fd(file, BIO_NOCLOSE);
    key->private = source ? PEM_read_bio_PrivateKey(source, NULL, NULL, (char[]){""}) : NULL;
    BIO_free(source);
    if (!key->private || !EVP_PKEY_is_a(key->private, "RSA") ||
        EVP_PKEY_get_bits(key->private) < KEY_BITS ||
        EVP_PKEY_get_size(key->private) > IDENTITY_KEY_BYTES_MAX)
        return fail(err, ERROR_HOST_ERROR,
                    "identity/%s in the state folder is not an unencrypted RSA key of 2048 to 8192 "
                    "bits: replace it, or remove it to have a new one made",
                    name);
    return describe_public_half(key, err);
}

static json_object *read_public_file(int folder, struct error *err)
{
    SCOPED_FD int file = openat(folder, PUBLIC_FILE, O_RDONLY | O_CLOEXEC);
    SCOPED_BUFFER struct buffer text = {0};

    if (file < 0 && errno == ENOENT)
        return json_new_object();
    if (file < 0) {
        error_set_errno(err, "cannot open identity/" PUBLIC_FILE " in the state folder");
        return NULL;
    }
    if (buffer_read_fd(&text, file, "identity/" PUBLIC_FILE, PUBLIC_FILE_MAX, err) < 0)
        return NULL;
    json_object *record = json_parse_object(text.data, text.size, err);
    if (!record)
        error_set(err, ERROR_HOST_ERROR,
                  "identity/" PUBLIC_FILE " in the state folder is damaged: remove it, which "
                  "withdraws only the keys that no longer sign");
    return record;
}

static void keep_old_key(struct key_store *store, json_object *key, int64_t until)
{
    if (!key || json_object_equal(key, store->signing.public) || until <= calendar_now() / SECOND ||
        json_length(store->old) == OLD_KEYS_MAX)
        return;
    json_object *entry = json_new_object();
    json_set(entry, "key", json_object_get(key));
    json_set_int(entry, "until", until);
    json_append(store->old, entry);
}

/* Reads key.pem, and brings public.json up to date with it. Comparing the two files shows whether
 * the key was replaced. So the old key also stays published when someone replaces or removes
 * key.pem by hand. */
static int store_refresh(struct key_store *store, bool drop_old, struct error *err)
{
    SCOPED_JSON json_object *before = read_public_file(store->folder, err);
    SCOPED_JSON json_object *after = json_new_object();
    json_object *old = json_get(before, "old", json_type_array);
    size_t size;

    if (!before || make_key_if_absent(store->folder, KEY_FILE, err) < 0 ||
        read_key(store->folder, KEY_FILE, &store->signing, err) < 0)
        return -1;
    json_release(&store->old);
    store->old = json_new_array();
    if (!drop_old)
        keep_old_key(store, json_get(before, "signing", json_type_object),
                     calendar_now() / SECOND + OVERLAP_SECONDS);
    for (size_t i = 0; !drop_old && i < json_length(old); i++) {
        json_object *entry = json_object_array_get_idx(old, i);
        int64_t until;

        if (json_get_int(entry, "until", 0, INT64_MAX, &until))
            keep_old_key(store, json_get(entry, "key", json_type_object), until);
    }
    json_set(after, "signing", json_object_get(store->signing.public));
    json_set(after, "old", json_object_get(store->old));
    if (json_object_equal(before, after))
        return 0;
    const char *text = json_format(after, true, &size);
    return write_file(store->folder, PUBLIC_FILE, text, size, err);
}

static int store_open(struct key_store *store, struct error *err)
{
    store->folder = paths_open_state("identity", err);
    if (store->folder < 0)
        return -1;
    store->lock = openat(store->folder, "lock", O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (store->lock < 0 || lock_take(store->lock, 0) < 0)
        return fail_errno(err, "cannot lock identity/ in the state folder");
    return store_refresh(store, false, err);
}

int identity_key_load(struct identity_key *key, struct error *err)
{
    SCOPED(store_close) struct key_store store = KEY_STORE_NONE;

    if (store_open(&store, err) < 0)
        return -1;
    *key = store.signing;
    store.signing = (struct identity_key){0};
    return 0;
}

static int apply_changes(struct key_store *store, struct key_changes changes, struct error *err)
{
    SCOPED_IDENTITY_KEY struct identity_key next = {0};
    const int folder = store->folder;

    /* The next key is read first, so that one which cannot sign never replaces one that can. */
    if (changes.rotate && (make_key_if_absent(folder, NEXT_FILE, err) < 0 ||
                           read_key(folder, NEXT_FILE, &next, err) < 0 ||
                           rename_file(folder, NEXT_FILE, KEY_FILE, err) < 0))
        return -1;
    if (changes.prepare && make_key_if_absent(folder, NEXT_FILE, err) < 0)
        return -1;
    return store_refresh(store, changes.drop_old, err);
}

/* Adds `key` unless it is there already: a verifier may refuse a set that has one id twice. */
static void publish(json_object *keys, json_object *key)
{
    for (size_t i = 0; i < json_length(keys); i++) {
        if (json_object_equal(json_object_array_get_idx(keys, i), key))
            return;
    }
    json_append(keys, json_object_get(key));
}

json_object *identity_key_set(struct key_changes changes, struct error *err)
{
    SCOPED(store_close) struct key_store store = KEY_STORE_NONE;
    SCOPED_IDENTITY_KEY struct identity_key next = {0};

    if (store_open(&store, err) < 0 || apply_changes(&store, changes, err) < 0 ||
        (!is_absent(store.folder, NEXT_FILE) && read_key(store.folder, NEXT_FILE, &next, err) < 0))
        return NULL;
    json_object *set = json_new_object();
    json_object *keys = json_new_array();
    json_set(set, "keys", keys);
    publish(keys, store.signing.public);
    if (next.public)
        publish(keys, next.public);
    for (size_t i = 0; i < json_length(store.old); i++)
        publish(keys, json_get(json_object_array_get_idx(store.old, i), "key", json_type_object));
    return set;
}
