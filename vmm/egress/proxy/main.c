/* mayfly-broker: the jailed proxy between one guest and the hosts that its egress rules allow. */
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/egress/grant.h"
#include "vmm/egress/proxy/authority.h"
#include "vmm/egress/proxy/session.h"
#include "vmm/egress/proxy/tls.h"
#include "vmm/egress/worker.h"
#include "vmm/jail/seccomp.h"

extern const struct seccomp_filter seccomp_broker;

static json_object *plan;

static void serve_connection(struct worker_connection *connection)
{
    session_serve(plan, connection->fds.fds[0], connection->fds.fds[1]);
}

static int prepare(struct buffer *certificate, struct error *err)
{
    if (worker_prepare(err) < 0 || !(plan = plan_read(EGRESS_PLAN_FD, err)))
        return -1;
    close(EGRESS_PLAN_FD);
    grant_set(json_get(plan, "hosts", json_type_array));
    if (!OPENSSL_init_ssl(OPENSSL_INIT_NO_LOAD_CONFIG, NULL))
        return fail(err, ERROR_HOST_ERROR, "cannot start OpenSSL");
    if (tls_prepare(json_get(plan, "trust", json_type_object), err) < 0 ||
        authority_create(certificate, err) < 0)
        return -1;
    return seccomp_enter(&seccomp_broker, err);
}

int main(void)
{
    struct buffer certificate = {0};
    struct error err;
    const bool failed = prepare(&certificate, &err) < 0;

    worker_greet(failed, failed ? err.message : certificate.data);
    if (!failed) {
        worker_serve(serve_connection, WORKER_BROKER);
        worker_finish();
    }
    _exit(failed ? EXIT_FAILURE : EXIT_SUCCESS);
}
