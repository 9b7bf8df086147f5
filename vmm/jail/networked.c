#include "vmm/jail/networked.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/single_threaded.h>

#include "vmm/base/fd.h"
#include "vmm/jail/privilege.h"

static const char *const system_paths[] = {
    /* Libraries that are loaded on first use */
    "/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/nix/store", "/etc/ld.so.cache",
    /* Entropy, and the number of processors */
    "/dev/urandom", "/sys/devices/system/cpu",
    /* Certificates and the TLS libraries' settings, but not the folders of private keys */
    "/etc/ssl/certs", "/etc/ssl/cert.pem", "/etc/ssl/ca-bundle.pem", "/etc/ssl/openssl.cnf",
    "/etc/pki/tls/certs", "/etc/pki/tls/openssl.cnf", "/etc/pki/ca-trust", "/etc/ca-certificates",
    "/etc/crypto-policies", "/etc/gnutls", "/usr/share/ca-certificates",
    "/usr/share/crypto-policies", "/usr/local/share/ca-certificates", "/var/lib/ca-certificates"};

int file_rules_begin(struct file_rules *rules, struct error *err)
{
    rules->landlock = landlock_deny_all(LANDLOCK_MAY_SIGNAL | LANDLOCK_MAY_CONNECT, err);
    if (rules->landlock < 0)
        return err->code == ERROR_LAYER_FORBIDDEN ? 0 : -1;
    for (size_t i = 0; i < ARRAY_LEN(system_paths); i++) {
        if (file_rules_allow(rules, system_paths[i], ACCESS_READ, err) < 0)
            return -1;
    }
    return 0;
}

int file_rules_allow(const struct file_rules *rules, const char *path, enum file_access access,
                     struct error *err)
{
    SCOPED_FD int fd = path && rules->landlock >= 0 ? open(path, O_PATH | O_CLOEXEC) : -1;

    if (fd >= 0 && landlock_allow(rules->landlock, fd, access, err) < 0)
        return fail_within(err, "%s", path);
    return 0;
}

void file_rules_close(struct file_rules *rules)
{
    fd_close(&rules->landlock);
}

int jail_confine_networked(const struct file_rules *rules, const struct seccomp_filter *filter,
                           struct error *err)
{
    if (!__libc_single_threaded)
        return fail(err, ERROR_INTERNAL, "a thread was started too early");
    /* Root needs this capability to reach a policy or a certificate in another user's home.
     * Landlock still decides what it can open. */
    if (privilege_keep_only(CAP_TO_MASK(CAP_DAC_READ_SEARCH), err) < 0)
        return -1;
    if (prctl(PR_SET_DUMPABLE, 0, 0, 0, 0) < 0)
        return fail_errno(err, "cannot stop core dumps");
    if ((rules->landlock >= 0 && landlock_enter(rules->landlock, err) < 0) ||
        seccomp_enter(filter, err) < 0)
        return -1;
    return JAIL_ALWAYS | (rules->landlock >= 0 ? JAIL_LANDLOCK : 0);
}
