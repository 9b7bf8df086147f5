/* Creates, runs and destroys a domain through libvirt's API. */
#include <libvirt/virterror.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "vmm/base/clock.h"
#include "vmm/base/memory.h"
#include "vmm/engine/libvirt/helper/helper.h"
#include "vmm/engine/libvirt/xml.h"

#define NAMES_MAX 65536

/* libvirt's message ends with QEMU's output, which may be several lines. */
static int fail_libvirt(struct error *err, const char *action)
{
    SCOPED_FREE char *message = text_copy(virGetLastErrorMessage());

    for (char *at = message; (at = strchr(at, '\n'));)
        *at = ' ';
    return fail(err, ERROR_HOST_ERROR, "libvirt cannot %s: %s", action, message);
}

virConnectPtr domain_connect(const struct libvirt_uri *uri, struct error *err)
{
    char text[LIBVIRT_URI_MAX];

    libvirt_uri_format(uri, text);
    /* An autostarted daemon would not listen on the named socket. */
    if (*uri->path)
        setenv("LIBVIRT_AUTOSTART", "0", 1);
    /* No alias in libvirt.conf can stand for this, as an alias has no colon. */
    virConnectPtr connection = virConnectOpen(text);
    if (!connection)
        fail_libvirt(err, "connect");
    return connection;
}

static bool is_taken(virConnectPtr connection, const char *name)
{
    virDomainPtr domain = virDomainLookupByName(connection, name);

    return domain && virDomainFree(domain) == 0;
}

/* libvirt keeps a log for each name that it has seen, so the lowest free one is used again. */
virDomainPtr domain_create(virConnectPtr connection, const struct libvirt_request *request,
                           struct error *err)
{
    /* The embedded driver cannot destroy a domain with its connection. Its jail does that. */
    const unsigned flags =
        VIR_DOMAIN_START_PAUSED |
        (request->uri.driver == LIBVIRT_EMBEDDED ? 0 : VIR_DOMAIN_START_AUTODESTROY);

    for (int number = 1; number <= NAMES_MAX; number++) {
        SCOPED_BUFFER struct buffer xml = {0};
        char name[32];

        snprintf(name, sizeof(name), "mayfly-%d", number);
        if (is_taken(connection, name))
            continue;
        if (xml_describe_domain(&xml, name, request, err) < 0)
            return NULL;
        virDomainPtr domain = virDomainCreateXML(connection, xml.data, flags);
        if (domain)
            return domain;
        /* This code with this error domain means that another helper took the name first. */
        if (virGetLastErrorCode() != VIR_ERR_OPERATION_FAILED ||
            virGetLastErrorDomain() != VIR_FROM_DOMAIN)
            break;
    }
    fail_libvirt(err, request->accelerated ? "start the domain on KVM" : "start the domain");
    return NULL;
}

int domain_run(virDomainPtr domain, struct error *err)
{
    return virDomainResume(domain) < 0 ? fail_libvirt(err, "run the domain") : 0;
}

bool domain_end(const char *folder, void *connection)
{
    virDomainPtr domain = virDomainLookupByUUIDString(connection, folder_uuid(folder).text);
    const bool gone =
        (domain && virDomainDestroy(domain) == 0) || virGetLastErrorCode() == VIR_ERR_NO_DOMAIN;

    if (domain)
        virDomainFree(domain);
    return gone;
}

/* A daemon that restarts after a crash adopts its domains again, but forgets to destroy them when
 * their connection closes. So destroy the domain explicitly. */
void domain_await_end(const struct libvirt_request *request, virConnectPtr connection)
{
    struct error ignored;

    if (connection && domain_end(request->folder, connection))
        return;
    for (;;) {
        connection = domain_connect(&request->uri, &ignored);
        if (connection && domain_end(request->folder, connection))
            return;
        if (connection)
            virConnectClose(connection);
        nanosleep(&(struct timespec){.tv_nsec = 200 * MILLISECOND}, NULL);
    }
}
