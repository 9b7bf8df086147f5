/* The scratch folder, with its markers, and the environment of the tasks' supervisors. */
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/paths.h"
#include "vmm/base/random.h"
#include "vmm/verify/values.h"
#include "vmm/verify/verify_run.h"

#define PROBE_MAX (64 * MIB)

struct token token_make(void)
{
    struct token token = {TOKEN_PREFIX};

    random_hex(token.text + strlen(TOKEN_PREFIX), TOKEN_DIGITS);
    return token;
}

const char *trial_path(struct trial *trial, const char *name)
{
    if (!json_get_text(trial->paths, name))
        json_set(trial->paths, name, new_text("%s/%s", trial->folder, name));
    return json_get_text(trial->paths, name);
}

static int write_file(const char *path, const void *data, size_t size, mode_t mode,
                      struct error *err)
{
    SCOPED_FD int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);

    return fd < 0 || fchmod(fd, mode) < 0 || fd_write_all(fd, data, size) < 0
               ? fail_errno(err, "cannot write %s", path)
               : 0;
}

int trial_write(struct trial *trial, const char *name, const char *text, struct error *err)
{
    return write_file(trial_path(trial, name), text, strlen(text), 0644, err);
}

int trial_mkdir(struct trial *trial, const char *name, struct error *err)
{
    const char *path = trial_path(trial, name);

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

/* A folder that nobody holds is from a run that was killed. */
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

/* It lies in the operator's state folder, so tasks use the file system that real ones do. */
static int make_folder(struct trial *trial, struct error *err)
{
    SCOPED_FD int parent = paths_open_state("verify", err);
    char path[64];

    if (parent < 0)
        return -1;
    if (flock(parent, LOCK_EX) < 0)
        return fail_errno(err, "cannot lock the state folder");
    remove_abandoned(parent);
    snprintf(path, sizeof(path), "%s/run-XXXXXX", fd_path(parent).text);
    if (!mkdtemp(path) || (trial->folder_lock = lock_folder(path)) < 0 ||
        !realpath(path, trial->folder))
        return fail_errno(err, "cannot make a scratch folder in the state folder");
    return 0;
}

static int furnish(struct trial *trial, struct error *err)
{
    SCOPED_BUFFER struct buffer probe = {0};
    char state[PATH_MAX];
    char path[PATH_MAX];

    if (paths_state(path, err) < 0)
        return -1;
    SCOPED_JSON json_object *images = realpath(path, state) ? new_text("%s/images", state) : NULL;
    if (!images || symlink(json_text(images), trial_path(trial, "images")) < 0 ||
        mkdir(trial_path(trial, GRANTED), 0700) < 0 ||
        mkdir(trial_path(trial, "denied"), 0700) < 0 || mkdir(trial_path(trial, "tmp"), 0700) < 0 ||
        symlink("../" DENIED_MARKER, trial_path(trial, LINKED_MARKER)) < 0)
        return fail_errno(err, "cannot prepare %s", trial->folder);
    if (paths_shipped("verify-probe", path, err) < 0 ||
        buffer_read_file(&probe, path, PROBE_MAX, err) < 0 ||
        write_file(trial_path(trial, PROBE_FILE), probe.data, probe.size, 0755, err) < 0 ||
        trial_write(trial, ALLOWED_MARKER, trial->allowed.text, err) < 0)
        return -1;
    return trial_write(trial, DENIED_MARKER, trial->denied.text, err);
}

/* A marker that is not there would be unreachable whatever the boundary did. */
static int add_marker(struct trial *trial, const char *given, const char *owner, struct error *err)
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
    json_append(trial->markers, marker);
    return says(marker, "path", path)
               ? 0
               : fail(err, "bad_usage", "the path of the marker %s is not UTF-8", given);
}

static int set_environment(struct trial *trial, struct error *err)
{
    unsetenv("MAYFLY_POLICY");
    unsetenv("MAYFLY_AUDIT");
    unsetenv("MAYFLY_API_KEY");
    unsetenv("MAYFLY_KEYS");
    if (setenv("MAYFLY_HOME", trial->folder, 1) < 0 ||
        setenv("TMPDIR", trial_path(trial, "tmp"), 1) < 0 ||
        setenv("MAYFLY_VERIFY_VARIABLE", trial->variable.text, 1) < 0)
        return fail_memory(err);
    return 0;
}

int trial_open(struct trial *trial, struct error *err)
{
    const struct word_list *markers = &trial->options->markers;
    struct subject *subjects[] = SUBJECTS(trial);

    for (size_t i = 0; i < ARRAY_LEN(subjects); i++)
        subjects[i]->job = JOB_NONE;
    trial->started = calendar_now();
    trial->paths = json_new_object();
    trial->canaries = json_new_object();
    trial->prints = json_new_object();
    trial->markers = json_new_array();
    trial->differences = json_new_array();
    trial->commands = json_new_array();
    trial->denials = json_new_array();
    trial->allowed = token_make();
    trial->denied = token_make();
    trial->variable = token_make();
    trial->planted = token_make();
    if (image_open(&trial->image, trial->image_name, err) < 0)
        return fail_within(err, "verify pulls no image");
    if (make_folder(trial, err) < 0 || furnish(trial, err) < 0 ||
        add_marker(trial, trial_path(trial, DENIED_MARKER), "verify", err) < 0)
        return -1;
    for (size_t i = 0; i < markers->count; i++) {
        if (add_marker(trial, markers->words[i], "operator", err) < 0)
            return -1;
    }
    return set_environment(trial, err);
}

void trial_close(struct trial *trial)
{
    struct subject *subjects[] = SUBJECTS(trial);
    json_object **values[] = {&trial->paths,   &trial->canaries, &trial->prints,
                              &trial->markers, &trial->commands, &trial->differences,
                              &trial->denials, &trial->listing};

    for (size_t i = 0; trial->paths && i < ARRAY_LEN(subjects); i++) {
        job_free(&subjects[i]->job);
        json_release(&subjects[i]->answers);
        json_release(&subjects[i]->result);
    }
    for (size_t i = 0; i < ARRAY_LEN(values); i++)
        json_release(values[i]);
    if (*trial->folder)
        remove_folder(trial->folder);
    buffer_free(&trial->transcript);
    image_close(&trial->image);
    fd_close(&trial->folder_lock);
    fd_close(&trial->interrupt);
}
