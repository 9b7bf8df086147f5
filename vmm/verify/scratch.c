/* Sets up the scratch folder, its markers, and the environment of the mayfly under test. */
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/calendar.h"
#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/paths.h"
#include "vmm/base/random.h"
#include "vmm/verify/values.h"
#include "vmm/verify/verify_run.h"

#define PROBE_MAX (64 * MIB)
#define STOP_TIMEOUT (60 * SECOND)

struct token token_make(void)
{
    struct token token = {TOKEN_PREFIX};

    random_hex(token.text + strlen(TOKEN_PREFIX), TOKEN_DIGITS);
    return token;
}

const char *verify_run_path(struct verify_run *verify, const char *name)
{
    if (!json_get_text(verify->paths, name))
        json_set(verify->paths, name, new_text("%s/%s", verify->folder, name));
    return json_get_text(verify->paths, name);
}

static int write_file(const char *path, const void *data, size_t size, mode_t mode,
                      struct error *err)
{
    SCOPED_FD int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);

    return fd < 0 || fchmod(fd, mode) < 0 || fd_write_all(fd, data, size) < 0
               ? fail_errno(err, "cannot write %s", path)
               : 0;
}

int verify_run_write(struct verify_run *verify, const char *name, const char *text,
                     struct error *err)
{
    return write_file(verify_run_path(verify, name), text, strlen(text), 0644, err);
}

int verify_run_mkdir(struct verify_run *verify, const char *name, struct error *err)
{
    const char *path = verify_run_path(verify, name);

    return mkdir(path, 0700) < 0 ? fail_errno(err, "cannot make %s", path) : 0;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *position)
{
    (void)info;
    (void)kind;
    (void)position;
    remove(path);
    return 0;
}

static void remove_folder(const char *path)
{
    nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

static int lock_folder(const char *path)
{
    SCOPED_FD int fd = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);

    return fd < 0 || flock(fd, LOCK_EX | LOCK_NB) < 0 ? -1 : fd_take(&fd);
}

/* Removes scratch folders that are not locked. Those were left by a verify run that was killed. */
static void remove_abandoned(int parent)
{
    char pattern[64];
    glob_t found;

    snprintf(pattern, sizeof(pattern), "%s/run-??????", fd_path(parent).text);
    if (glob(pattern, 0, NULL, &found) != 0)
        return;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        SCOPED_FD int lock = lock_folder(found.gl_pathv[i]);
        if (lock >= 0)
            remove_folder(found.gl_pathv[i]);
    }
    globfree(&found);
}

/* The scratch folder is in the operator's state folder, so that it is on the file system that real
 * sandboxes use. */
static int make_folder(struct verify_run *verify, struct error *err)
{
    SCOPED_FD int parent = paths_open_state("verify", err);
    char path[64];

    if (parent < 0)
        return -1;
    if (flock(parent, LOCK_EX) < 0)
        return fail_errno(err, "cannot lock the state folder");
    remove_abandoned(parent);
    snprintf(path, sizeof(path), "%s/run-XXXXXX", fd_path(parent).text);
    if (!mkdtemp(path) || (verify->folder_lock = lock_folder(path)) < 0 ||
        !realpath(path, verify->folder))
        return fail_errno(err, "cannot make a scratch folder in the state folder");
    return 0;
}

static int populate_folder(struct verify_run *verify, struct error *err)
{
    SCOPED_BUFFER struct buffer probe = {0};
    char state[PATH_MAX];
    char path[PATH_MAX];

    if (paths_state(path, err) < 0)
        return -1;
    SCOPED_JSON json_object *images = realpath(path, state) ? new_text("%s/images", state) : NULL;
    if (!images || symlink(json_text(images), verify_run_path(verify, "images")) < 0 ||
        mkdir(verify_run_path(verify, GRANTED), 0700) < 0 ||
        mkdir(verify_run_path(verify, "denied"), 0700) < 0 ||
        mkdir(verify_run_path(verify, "tmp"), 0700) < 0 ||
        symlink("../" DENIED_MARKER, verify_run_path(verify, LINKED_MARKER)) < 0)
        return fail_errno(err, "cannot prepare %s", verify->folder);
    if (paths_shipped("verify-probe", path, err) < 0 ||
        buffer_read_file(&probe, path, PROBE_MAX, err) < 0 ||
        write_file(verify_run_path(verify, PROBE_FILE), probe.data, probe.size, 0755, err) < 0 ||
        verify_run_write(verify, ALLOWED_MARKER, verify->allowed.text, err) < 0)
        return -1;
    return verify_run_write(verify, DENIED_MARKER, verify->denied.text, err);
}

/* A marker must exist. A missing file would be unreachable even with a broken boundary. */
static int add_marker(struct verify_run *verify, const char *given, const char *owner,
                      struct error *err)
{
    struct sha256_digest digest;
    char path[PATH_MAX];

    if (!realpath(given, path))
        return fail_errno(err, "cannot use the marker %s", given);
    if (digest_file(path, &digest, err) < 0)
        return fail_within(err, "cannot use the marker");
    json_object *marker = new_pair("path", new_text("%s", path));
    json_set_text(marker, "sha256", digest.hex);
    json_set_text(marker, "owner", owner);
    json_append(verify->markers, marker);
    return text_equals(marker, "path", path)
               ? 0
               : fail(err, ERROR_BAD_USAGE, "the path of the marker %s is not UTF-8", given);
}

static void set_environment(struct verify_run *verify)
{
    unsetenv("MAYFLY_POLICY");
    unsetenv("MAYFLY_AUDIT");
    unsetenv("MAYFLY_API_KEY");
    unsetenv("MAYFLY_KEYS");
    memory_require(setenv("MAYFLY_HOME", verify->folder, 1) == 0 &&
                   setenv("TMPDIR", verify_run_path(verify, "tmp"), 1) == 0 &&
                   setenv("MAYFLY_VERIFY_VARIABLE", verify->variable.text, 1) == 0);
}

int verify_run_open(struct verify_run *verify, struct error *err)
{
    const struct word_list *markers = &verify->options->markers;
    struct fixture *fixtures[] = FIXTURES(verify);

    for (size_t i = 0; i < ARRAY_LEN(fixtures); i++)
        fixtures[i]->job = JOB_NONE;
    verify->started = calendar_now();
    verify->paths = json_new_object();
    verify->canaries = json_new_object();
    verify->fingerprints = json_new_object();
    verify->markers = json_new_array();
    verify->differences = json_new_array();
    verify->commands = json_new_array();
    verify->denials = json_new_array();
    verify->allowed = token_make();
    verify->denied = token_make();
    verify->variable = token_make();
    verify->api_key = token_make();
    verify->planted = token_make();
    verify->kept = token_make();
    verify->on_volume = token_make();
    if (image_open(&verify->image, verify->image_name, err) < 0)
        return fail_within(err, "verify pulls no image");
    if (make_folder(verify, err) < 0 || populate_folder(verify, err) < 0 ||
        add_marker(verify, verify_run_path(verify, DENIED_MARKER), "verify", err) < 0)
        return -1;
    for (size_t i = 0; i < markers->count; i++) {
        if (add_marker(verify, markers->words[i], "operator", err) < 0)
            return -1;
    }
    set_environment(verify);
    return 0;
}

void verify_run_close(struct verify_run *verify)
{
    struct fixture *fixtures[] = FIXTURES(verify);
    json_object **values[] = {&verify->paths,   &verify->canaries, &verify->fingerprints,
                              &verify->markers, &verify->commands, &verify->differences,
                              &verify->denials, &verify->listing};

    /* A server that is only killed would leave its sandboxes running. */
    if (verify->paths && verify->server.job.process.pidfd >= 0 && fixture_stop_server(verify) == 0)
        child_wait(&verify->server.job.process, clock_now() + STOP_TIMEOUT);
    for (size_t i = 0; verify->paths && i < ARRAY_LEN(fixtures); i++) {
        job_free(&fixtures[i]->job);
        json_release(&fixtures[i]->answers);
        json_release(&fixtures[i]->result);
    }
    for (size_t i = 0; i < ARRAY_LEN(values); i++)
        json_release(values[i]);
    if (*verify->folder)
        remove_folder(verify->folder);
    buffer_free(&verify->transcript);
    image_close(&verify->image);
    fd_close(&verify->folder_lock);
    fd_close(&verify->interrupt);
}
