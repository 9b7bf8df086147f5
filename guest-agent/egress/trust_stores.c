#include "guest-agent/egress/trust_stores.h"

#include <dirent.h>
#include <fnmatch.h>
#include <pwd.h>
#include <stdio.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/inotify.h>
#include <sys/stat.h>
#include <unistd.h>

#include "guest-agent/egress/trust_edit.h"
#include "vmm/base/base64.h"
#include "vmm/base/child.h"
#include "vmm/base/clock.h"
#include "vmm/base/memory.h"

#define BUNDLE_MAX (16 * MIB)
#define DEBIAN_BUNDLE "/etc/ssl/certs/ca-certificates.crt"
#define FEDORA_TRUST "/etc/pki/ca-trust"
#define FEDORA_BUNDLE FEDORA_TRUST "/extracted/pem/tls-ca-bundle.pem"
#define FEDORA_TOOL "/usr/bin/update-ca-trust"
#define PYTHON_PACKAGES "/python3*/*-packages"

#define NSS_MODULE                                                                                 \
    "\nlibrary=libsoftokn3.so\nname=mayfly\nparameters=configdir='sql:" TRUST_NSS_FOLDER           \
    "' flags=readOnly,noKeyDB,noModDB tokenDescription='mayfly'\n"
/* For the programs that have no store but these variables, such as Node's own builds. */
#define SUDO_SETTINGS                                                                              \
    "Defaults env_keep += \"SSL_CERT_FILE REQUESTS_CA_BUNDLE NODE_EXTRA_CA_CERTS PIP_CERT "        \
    "AWS_CA_BUNDLE DENO_CERT GRPC_DEFAULT_SSL_ROOTS_FILE_PATH\""

enum kind {
    PEM,
    JAVA,
    HASHED, /* a folder with a file for each certificate, named for its subject */
    NSS,    /* the library, whose stores are in users' homes */
    CHROMIUM,
    FIREFOX,
    SUDO,
};

/* Each path that matches a pattern is a store, unless `created` names a file to make for it. */
static const struct store {
    enum kind kind;
    const char *pattern;
    const char *created;
} stores[] = {
    {PEM, "/etc/ssl/@(cert.pem|ca-bundle.pem)", NULL},
    {PEM, "/etc/pki/tls/certs/ca-bundle.crt", NULL},
    {PEM, FEDORA_BUNDLE, NULL},
    {PEM, FEDORA_TRUST "/extracted/openssl/ca-bundle.trust.crt", NULL},
    /* p11-kit reads these, for GnuTLS and NSS. */
    {PEM, FEDORA_TRUST "/source/anchors", FEDORA_TRUST "/source/anchors/mayfly.pem"},
    /* An image with no store gets this one, which most libraries try. */
    {PEM, "/etc", DEBIAN_BUNDLE},
    {HASHED, "/etc/ssl/certs", NULL},

    {PEM, "/usr/lib" PYTHON_PACKAGES "/@(certifi|botocore)/cacert.pem", NULL},
    {PEM, "/usr/lib" PYTHON_PACKAGES "/pip/_vendor/certifi/cacert.pem", NULL},
    {PEM, "/usr/local/lib" PYTHON_PACKAGES "/@(certifi|botocore)/cacert.pem", NULL},
    {PEM, "/usr/local/lib" PYTHON_PACKAGES "/pip/_vendor/certifi/cacert.pem", NULL},
    {PEM, "/usr/local/lib" PYTHON_PACKAGES "/grpc/_cython/_credentials/roots.pem", NULL},
    {PEM, "/opt/*/lib" PYTHON_PACKAGES "/@(certifi|botocore)/cacert.pem", NULL},
    {PEM, "/opt/*/ssl/cacert.pem", NULL}, /* conda */

    {JAVA, "/etc/ssl/certs/java/cacerts", NULL},
    {JAVA, FEDORA_TRUST "/extracted/java/cacerts", NULL},
    {JAVA, "/usr/@(java|local)/*/@(.|jre)/lib/security/cacerts", NULL},
    {JAVA, "/usr/lib/jvm/*/@(.|jre)/lib/security/cacerts", NULL},
    {JAVA, "/opt/*/@(.|jre|openjdk)/lib/security/cacerts", NULL},
    {JAVA, "/opt/*/lib/jvm/lib/security/cacerts", NULL},
    {JAVA, "/root/.sdkman/candidates/java/*/lib/security/cacerts", NULL},
    {JAVA, "/home/*/.sdkman/candidates/java/*/lib/security/cacerts", NULL},

    {NSS, "/usr/@(lib|lib64)/@(.|*-linux-gnu)/libnss3.so", NULL},
    /* Browsers' policies, which hold whatever $HOME is. */
    {CHROMIUM, "/etc/chromium", "/etc/chromium/policies/managed/mayfly.json"},
    {CHROMIUM, "/opt/google/chrome", "/etc/opt/chrome/policies/managed/mayfly.json"},
    {FIREFOX, "/usr/@(lib|lib64)/firefox*", "/etc/firefox/policies/policies.json"},
    {SUDO, "/etc/sudoers.d", "/etc/sudoers.d/mayfly"},
};

struct scan {
    const struct certificates *certificates;
    int watcher;
    struct buffer texts[SUDO + 1]; /* what each kind of text file gets */
};

void trust_stores_read_system(struct buffer *bundle)
{
    struct error ignored;

    if (buffer_read_file(bundle, DEBIAN_BUNDLE, BUNDLE_MAX, &ignored) < 0)
        (void)!buffer_read_file(bundle, FEDORA_BUNDLE, BUNDLE_MAX, &ignored);
}

static void add_hashed(const char *folder, const struct certificate *certificate)
{
    SCOPED_FREE char *path = NULL;
    struct stat info;

    /* The system's own entries are links. Certificates with one subject take the next number. */
    for (unsigned number = 0; !path || (lstat(path, &info) == 0 && S_ISLNK(info.st_mode));
         number++) {
        free(path);
        path = text_format("%s/%08x.%u", folder, certificate_subject_hash(certificate), number);
    }
    trust_edit_apply(path, &(struct trust_edit){certificate->pem.data, .creates = true});
}

/* Names our database in each user's list of modules. That is done as the user, who then owns what
 * is created. */
static void add_to_homes(void)
{
    FILE *users = fopen("/etc/passwd", "re");
    struct stat info;

    /* cppcheck-suppress fgetpwentCalled ; the agent has one thread */
    for (const struct passwd *user; users && (user = fgetpwent(users));) {
        if (*user->pw_dir != '/' || stat(user->pw_dir, &info) < 0 || info.st_uid != user->pw_uid)
            continue;
        SCOPED_FREE char *usual = text_format("%s/.pki/nssdb/pkcs11.txt", user->pw_dir);
        SCOPED_FREE char *newer = text_format("%s/.local/share/pki/nssdb/pkcs11.txt", user->pw_dir);
        setfsgid(user->pw_gid);
        setfsuid(user->pw_uid);
        trust_edit_apply(newer, &(struct trust_edit){.text = NSS_MODULE});
        trust_edit_apply(usual,
                         &(struct trust_edit){NSS_MODULE, .creates = access(newer, F_OK) < 0});
        setfsuid(0);
        setfsgid(0);
    }
    if (users)
        fclose(users);
}

static void add_to_store(const struct scan *scan, const struct store *store, const char *path)
{
    const struct trust_edit edit = {scan->texts[store->kind].data, scan->certificates,
                                    .creates = store->created};

    if (store->kind == NSS) {
        add_to_homes();
    } else if (store->kind == HASHED) {
        for (size_t i = 0; i < scan->certificates->count; i++)
            add_hashed(path, &scan->certificates->items[i]);
    } else {
        trust_edit_apply(store->created ?: path, &edit);
    }
}

/* Visits what matches `rest` in `folder`, and watches each folder on the way. */
static void visit(const struct scan *scan, const struct store *store, const char *folder,
                  const char *rest)
{
    if (!*rest) {
        if (access(folder, F_OK) == 0)
            add_to_store(scan, store, folder);
        return;
    }
    SCOPED_FREE char *name = text_copy_n(rest + 1, strcspn(rest + 1, "/"));
    const char *below = rest + 1 + strlen(name);
    if (inotify_add_watch(scan->watcher, *folder ? folder : "/",
                          IN_CREATE | IN_MOVED_TO | IN_CLOSE_WRITE | IN_ONLYDIR) < 0 &&
        access(*folder ? folder : "/", X_OK) < 0)
        return;
    if (!strpbrk(name, "*@")) {
        SCOPED_FREE char *path = text_format("%s/%s", folder, name);
        visit(scan, store, path, below);
        return;
    }
    DIR *listing = opendir(folder);
    /* cppcheck-suppress readdirCalled ; the stream is not shared */
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        if (fnmatch(name, entry->d_name, FNM_EXTMATCH | FNM_PERIOD) == 0) {
            SCOPED_FREE char *path = text_format("%s/%s", folder, entry->d_name);
            visit(scan, store, path, below);
        }
    }
    if (listing)
        closedir(listing);
}

void trust_stores_add(const struct certificates *certificates, int watcher)
{
    struct scan scan = {certificates, .watcher = watcher};
    struct buffer *chromium = &scan.texts[CHROMIUM];

    buffer_printf(chromium, TRUST_JSON_START "\"CACertificates\": [");
    for (size_t i = 0; i < certificates->count; i++) {
        const struct certificate *each = &certificates->items[i];
        buffer_append(&scan.texts[PEM], each->pem.data, each->pem.size);
        buffer_printf(chromium, "%s\"", i ? ", " : "");
        base64_append(chromium, each->der.data, each->der.size);
        buffer_printf(chromium, "\"");
    }
    buffer_printf(chromium, "]}\n");
    buffer_printf(&scan.texts[FIREFOX], TRUST_JSON_START
                  "\"policies\": {\"Certificates\": {\"Install\": [\"" TRUST_FIRST "\"]}}}\n");
    buffer_printf(&scan.texts[SUDO], SUDO_SETTINGS);
    inotify_add_watch(watcher, "/etc/ssl/certs", IN_CREATE | IN_MOVED_TO | IN_CLOSE_WRITE);
    for (size_t i = 0; i < ARRAY_LEN(stores); i++)
        visit(&scan, &stores[i], "", stores[i].pattern);
    for (size_t i = 0; i < ARRAY_LEN(scan.texts); i++)
        buffer_free(&scan.texts[i]);
}

/* The tool writes each certificate's name above it. */
int trust_stores_regenerate(struct error *err)
{
    SCOPED_BUFFER struct buffer bundle = {0};
    SCOPED_CHILD struct child tool = CHILD_NONE;
    const struct child_spec spec = {FEDORA_TOOL, (const char *[]){FEDORA_TOOL, "extract", NULL},
                                    (const char *[]){"PATH=/usr/sbin:/usr/bin", NULL},
                                    (int[]){-1, -1, -1}, .fd_count = 3};

    if (buffer_read_file(&bundle, FEDORA_BUNDLE, BUNDLE_MAX, err) < 0 || !bundle.data ||
        !strstr(bundle.data, "# " RELAY_CA_NAME))
        return 0;
    if (child_spawn(&spec, &tool, err) < 0)
        return -1;
    return child_wait(&tool, clock_now() + 60 * SECOND) == 0
               ? 0
               : fail(err, ERROR_GUEST_ERROR, FEDORA_TOOL " did not take out the sandbox's CA");
}
