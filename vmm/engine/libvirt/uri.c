#include "vmm/engine/libvirt/uri.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/thread.h"

static const struct form {
    const char *start;
    const char *parameter;
    enum libvirt_driver driver;
} forms[] = {
    /* The first three are indexed by enum libvirt_driver, and are the forms that
     * libvirt_uri_format() writes. */
    {"qemu+unix:///system", "?socket=", LIBVIRT_SYSTEM},
    {"qemu+unix:///session", "?socket=", LIBVIRT_SESSION},
    {"qemu:///embed", "?root=", LIBVIRT_EMBEDDED},
    {"qemu:///system", "?socket=", LIBVIRT_SYSTEM},
    {"qemu:///session", "?socket=", LIBVIRT_SESSION},
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct libvirt_uri chosen;
static bool is_chosen;

static const char *skip_prefix(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) ? NULL : text + strlen(start);
}

static int decode_path(const char *text, char path[LIBVIRT_PATH_MAX], struct error *err)
{
    size_t length = 0;

    for (; *text; text++) {
        char byte = *text;

        if (byte == '%') {
            if (!isxdigit((unsigned char)text[1]) || !isxdigit((unsigned char)text[2]))
                return fail(err, ERROR_BAD_USAGE, "a '%%' in a URI needs two hexadecimal digits");
            byte = (char)strtol((const char[]){text[1], text[2], '\0'}, NULL, 16);
            text += 2;
        }
        if (iscntrl((unsigned char)byte))
            return fail(err, ERROR_BAD_USAGE, "the URI's path has a control character");
        if (length == LIBVIRT_PATH_MAX - 1)
            return fail(err, ERROR_BAD_USAGE, "the URI's path is over %zu bytes", length);
        path[length++] = byte;
    }
    path[length] = '\0';
    return *path == '/' ? 0 : fail(err, ERROR_BAD_USAGE, "the URI's path must be absolute");
}

int libvirt_uri_parse(struct libvirt_uri *uri, const char *text, struct error *err)
{
    for (const struct form *form = forms; form < forms + ARRAY_LEN(forms); form++) {
        const char *rest = skip_prefix(text, form->start);
        const char *path = rest ? skip_prefix(rest, form->parameter) : NULL;

        *uri = (struct libvirt_uri){.driver = form->driver};
        if (rest && !*rest)
            return 0;
        if (path && !strpbrk(path, "&;#"))
            return decode_path(path, uri->path, err);
    }
    return fail(err, ERROR_BAD_USAGE,
                "'%.200s' is not a local libvirt URI: give qemu:///system or qemu:///session, with "
                "at most ?socket=PATH, or qemu:///embed",
                text);
}

void libvirt_uri_format(const struct libvirt_uri *uri, char text[LIBVIRT_URI_MAX])
{
    const struct form *form = &forms[uri->driver];
    char *end = stpcpy(stpcpy(text, form->start), *uri->path ? form->parameter : "");

    for (const unsigned char *at = (const unsigned char *)uri->path; *at; at++) {
        const bool plain = isalnum(*at) || strchr("/-._", *at);
        end += plain ? snprintf(end, 2, "%c", *at) : snprintf(end, 4, "%%%02X", *at);
    }
}

int libvirt_uri_choose(const char *text, struct error *err)
{
    HOLD(&mutex);

    if (libvirt_uri_parse(&chosen, text, err) < 0)
        return -1;
    is_chosen = chosen.is_named = true;
    return 0;
}

/* Connects, because a killed daemon leaves its socket file behind. EAGAIN means a live daemon with
 * a full backlog. */
static bool is_listening(const char *path)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    SCOPED_FD int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);

    if (strlen(path) >= sizeof(address.sun_path))
        return false;
    memcpy(address.sun_path, path, strlen(path));
    return connect(fd, (struct sockaddr *)&address, sizeof(address)) == 0 || errno == EAGAIN;
}

static const char *getenv_nonempty(const char *name)
{
    const char *value = getenv(name);

    return value && *value ? value : NULL;
}

/* Where libvirt's own clients look: root has the system's daemon, and anyone else a session. */
static void find_daemon(struct libvirt_uri *uri)
{
    static const char *const sockets[] = {"virtqemud-sock", "libvirt-sock"};
    const char *folder = geteuid() == 0 ? "/run" : getenv_nonempty("XDG_RUNTIME_DIR");
    const char *below = "";

    if (!folder && !(folder = getenv_nonempty("XDG_CACHE_HOME"))) {
        folder = getenv_nonempty("HOME");
        below = "/.cache";
    }
    uri->driver = geteuid() == 0 ? LIBVIRT_SYSTEM : LIBVIRT_SESSION;
    for (size_t i = 0; folder && *folder == '/' && i < ARRAY_LEN(sockets); i++) {
        snprintf(uri->path, sizeof(uri->path), "%s%s/libvirt/%s", folder, below, sockets[i]);
        if (is_listening(uri->path))
            return;
    }
    *uri = (struct libvirt_uri){.driver = LIBVIRT_EMBEDDED};
}

const struct libvirt_uri *libvirt_uri_chosen(struct error *err)
{
    static const char *const names[] = {"MAYFLY_CONNECT", "LIBVIRT_DEFAULT_URI"};
    HOLD(&mutex);

    for (size_t i = 0; i < ARRAY_LEN(names) && !is_chosen; i++) {
        const char *text = getenv_nonempty(names[i]);
        if (text && libvirt_uri_parse(&chosen, text, err) < 0) {
            error_prefix(err, "%s", names[i]);
            return NULL;
        }
        is_chosen = text != NULL;
        chosen.is_named = is_chosen && i == 0;
    }
    if (!is_chosen)
        find_daemon(&chosen);
    is_chosen = true;
    return &chosen;
}
