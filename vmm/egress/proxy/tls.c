#include "vmm/egress/proxy/tls.h"

#include <openssl/err.h>
#include <openssl/x509v3.h>
#include <pthread.h>

#include "vmm/base/clock.h"
#include "vmm/base/memory.h"
#include "vmm/egress/address.h"
#include "vmm/egress/host.h"
#include "vmm/egress/proxy/authority.h"

#define HANDSHAKE_TIMEOUT (60 * SECOND)
#define HELLO_SIZE_MAX (64 * KIB)
/* As ALPN spells them (RFC 7301) */
#define ALPN_HTTP1 "\x08http/1.1"
#define ALPN_BOTH "\x02h2" ALPN_HTTP1

/* Roots are parsed at their first use: a system's bundle takes tens of milliseconds. */
struct roots {
    const char *text;
    X509_STORE *store;
    struct roots *next;
};

struct hello_check {
    const char *host;
    bool local;
    bool matches;
};

static SSL_CTX *towards_guest;
static SSL_CTX *towards_upstream;
static json_object *trusted;

/* For tls_check_hello(): checks the server name (SNI, RFC 6066, section 3), then suspends the
 * handshake. Other handshakes continue. */
static int on_hello(SSL *tls, int *alert, void *unused)
{
    struct hello_check *check = SSL_get_app_data(tls);
    const unsigned char *list;
    char name[HOST_SIZE];
    size_t size;

    (void)alert;
    (void)unused;
    if (!check)
        return SSL_CLIENT_HELLO_SUCCESS;
    check->matches = !SSL_client_hello_get0_ext(tls, TLSEXT_TYPE_server_name, &list, &size) ||
                     (size > 5 && (size_t)(list[0] << 8 | list[1]) == size - 2 && list[2] == 0 &&
                      (size_t)(list[3] << 8 | list[4]) == size - 5 &&
                      host_parse((const char *)list + 5, size - 5, name) &&
                      (!strcmp(name, check->host) || (check->local && host_is_localhost(name))));
    return SSL_CLIENT_HELLO_RETRY;
}

static int choose_protocol(SSL *tls, const unsigned char **chosen, unsigned char *chosen_size,
                           const unsigned char *offered, unsigned size, void *unused)
{
    const int found =
        SSL_select_next_proto((unsigned char **)chosen, chosen_size,
                              (const unsigned char *)ALPN_BOTH, strlen(ALPN_BOTH), offered, size);

    (void)tls;
    (void)unused;
    return found == OPENSSL_NPN_NEGOTIATED ? SSL_TLSEXT_ERR_OK : SSL_TLSEXT_ERR_NOACK;
}

bool tls_is_http2(const struct stream *stream)
{
    const unsigned char *name = NULL;
    unsigned size = 0;

    if (stream->tls)
        SSL_get0_alpn_selected(stream->tls, &name, &size);
    return size == 2 && !memcmp(name, "h2", 2);
}

static SSL_CTX *make_context(const SSL_METHOD *method)
{
    SSL_CTX *context = SSL_CTX_new(method);

    if (!context || !SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION))
        return NULL;
    /* Many peers close without a close_notify. HTTP's own framing shows any truncation. */
    SSL_CTX_set_options(context,
                        SSL_OP_NO_RENEGOTIATION | SSL_OP_NO_TICKET | SSL_OP_IGNORE_UNEXPECTED_EOF);
    SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_num_tickets(context, 0);
    return context;
}

int tls_prepare(json_object *trust, struct error *err)
{
    trusted = trust;
    towards_guest = make_context(TLS_server_method());
    towards_upstream = make_context(TLS_client_method());
    if (!towards_guest || !towards_upstream)
        return fail(err, ERROR_HOST_ERROR, "cannot set up TLS");
    SSL_CTX_set_client_hello_cb(towards_guest, on_hello, NULL);
    SSL_CTX_set_alpn_select_cb(towards_guest, choose_protocol, NULL);
    SSL_CTX_set_verify(towards_upstream, SSL_VERIFY_PEER, NULL);
    return 0;
}

static void release_tls(SSL **tls)
{
    SSL_free(*tls);
}

int tls_check_hello(struct stream *guest, const char *host, bool local, struct error *err)
{
    SCOPED(release_tls) SSL *tls = SSL_new(towards_guest);
    BIO *copy = tls ? BIO_new(BIO_s_mem()) : NULL;
    struct hello_check check = {.host = host, .local = local};

    memory_require(copy);
    SSL_set_bio(tls, copy, BIO_new(BIO_s_null()));
    SSL_set_app_data(tls, &check);
    for (size_t fed = 0; fed < HELLO_SIZE_MAX;) {
        if (fed == fifo_size(&guest->in) && stream_await(guest, HANDSHAKE_TIMEOUT, err) < 0)
            return -1;
        const int size = (int)(fifo_size(&guest->in) - fed);
        memory_require(BIO_write(copy, fifo_front(&guest->in) + fed, size) == size);
        fed = fifo_size(&guest->in);
        ERR_clear_error();
        if (SSL_get_error(tls, SSL_accept(tls)) != SSL_ERROR_WANT_READ)
            break;
    }
    return check.matches ? 0
                         : fail(err, ERROR_DENIED, "the TLS server name is not the CONNECT target");
}

/* Starts TLS on the stream. OpenSSL first reads the bytes already buffered in stream->in. */
static bool attach(struct stream *stream, SSL_CTX *context)
{
    stream->tls = SSL_new(context);
    BIO *socket = stream->tls ? BIO_new_fd(stream->fd, BIO_NOCLOSE) : NULL;
    BIO *reader = socket ? BIO_new(BIO_f_buffer()) : NULL;
    const size_t size = fifo_size(&stream->in);

    if (!reader || !BIO_up_ref(socket)) {
        BIO_free(reader);
        BIO_free(socket);
        return false;
    }
    SSL_set_bio(stream->tls, BIO_push(reader, socket), socket);
    const bool ready =
        BIO_set_read_buffer_size(reader, STREAM_CHUNK) > 0 &&
        BIO_set_buffer_read_data(reader, (void *)fifo_front(&stream->in), (long)size) > 0;
    fifo_drop(&stream->in, size);
    return ready;
}

static int handshake(struct stream *stream, struct stream *guest, struct error *err)
{
    for (;;) {
        ERR_clear_error();
        const int result = SSL_do_handshake(stream->tls);
        if (result == 1)
            return 0;
        if (!stream_tls_waits(stream, result))
            break;
        if (stream_wait(stream, guest, HANDSHAKE_TIMEOUT, err) < 0)
            return -1;
        if (guest && guest->broken)
            return fail(err, ERROR_CLOSED, "the guest closed the connection");
    }
    const long verdict = SSL_get_verify_result(stream->tls);
    const char *cause = verdict == X509_V_OK ? ERR_reason_error_string(ERR_peek_last_error())
                                             : X509_verify_cert_error_string(verdict);
    stream->broken = true;
    return fail(err, ERROR_TLS, "TLS with the %s failed: %s", guest ? "upstream" : "guest",
                cause ? cause : "the connection was closed");
}

int tls_accept(struct stream *guest, const char *host, bool local, struct error *err)
{
    if (!attach(guest, towards_guest) ||
        !(local ? authority_certify_local : authority_certify)(guest->tls, host))
        return fail(err, ERROR_HOST_ERROR, "cannot make a certificate");
    SSL_set_accept_state(guest->tls);
    return handshake(guest, NULL, err);
}

/* A certificate that cannot be read is left out, and so is not trusted. */
static X509_STORE *parse_roots(const char *text)
{
    X509_STORE *store = X509_STORE_new();
    BIO *source = store ? BIO_new_mem_buf(text, -1) : NULL;

    for (int left = 0; source && (left = BIO_pending(source)) > 0;) {
        X509 *root = PEM_read_bio_X509(source, NULL, NULL, (char[]){""});
        if (root)
            X509_STORE_add_cert(store, root);
        X509_free(root);
        if (BIO_pending(source) == left)
            break;
    }
    BIO_free(source);
    return store;
}

static X509_STORE *find_roots(const char *ca_file)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct roots *parsed;
    const char *text = json_get_text(trusted, ca_file ? ca_file : "");

    pthread_mutex_lock(&lock);
    struct roots *roots = parsed;
    while (roots && roots->text != text)
        roots = roots->next;
    if (!roots) {
        roots = memory_new(1, sizeof(*roots));
        *roots = (struct roots){text, parse_roots(text), parsed};
        parsed = roots;
    }
    pthread_mutex_unlock(&lock);
    return roots->store;
}

/* OpenSSL lets no wildcard match a label with an underscore, as browsers and curl do. But it
 * matches a wildcard with itself. */
static bool expect_name(X509_VERIFY_PARAM *checks, const char *host)
{
    const size_t label = strcspn(host, ".");
    SCOPED_FREE char *wildcard = text_format("*%s", host + label);

    return X509_VERIFY_PARAM_set1_host(checks, host, 0) &&
           (!memchr(host, '_', label) || !host[label] || !strchr(host + label + 1, '.') ||
            X509_VERIFY_PARAM_add1_host(checks, wildcard, 0));
}

int tls_connect(struct stream *upstream, struct stream *guest, const char *host,
                const char *ca_file, bool http2, struct error *err)
{
    const char *offered = http2 ? ALPN_BOTH : ALPN_HTTP1;
    X509_STORE *roots = find_roots(ca_file);
    struct in6_addr address;

    if (!roots || !attach(upstream, towards_upstream))
        return fail(err, ERROR_HOST_ERROR, "cannot set up TLS");
    SSL *tls = upstream->tls;
    X509_VERIFY_PARAM *checks = SSL_get0_param(tls);
    const bool named =
        address_parse(host, &address)
            ? X509_VERIFY_PARAM_set1_ip_asc(checks, host)
            : expect_name(checks, host) && SSL_set_tlsext_host_name(tls, (char *)host);
    /* A trust root may be an intermediate, or the server's own certificate. */
    if (!named || !X509_VERIFY_PARAM_set_flags(checks, X509_V_FLAG_PARTIAL_CHAIN) ||
        !SSL_set1_verify_cert_store(tls, roots) ||
        SSL_set_alpn_protos(tls, (const unsigned char *)offered, (unsigned)strlen(offered)) != 0)
        return fail(err, ERROR_HOST_ERROR, "cannot set up TLS");
    X509_VERIFY_PARAM_set_hostflags(checks, X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS);
    SSL_set_connect_state(tls);
    return handshake(upstream, guest, err);
}
