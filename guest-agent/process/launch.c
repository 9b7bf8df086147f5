#include "guest-agent/process/launch.h"

#include <errno.h>
#include <grp.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "guest-agent/boot/boot.h"
#include "guest-agent/process/account.h"
#include "guest-agent/process/login_shell.h"
#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/protocol/login_path.h"

#define DEFAULT_PATH "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
/* PATH, HOME, HOSTNAME, TERM, USER, LOGNAME and LOGIN_PATH_VARIABLE. */
#define DEFAULT_VARIABLES 7

static char **string_list(json_object *request, const char *key, size_t spare)
{
    return (char **)json_text_list(json_get(request, key, json_type_array), spare);
}

/* Returns the variable's value, after giving it `value` if it had none. */
static const char *ensure_variable(char **env, const char *name, const char *value)
{
    size_t length = strlen(name);

    while (*env && (strncmp(*env, name, length) != 0 || (*env)[length] != '='))
        env++;
    if (!*env)
        *env = text_format("%s=%s", name, value);
    return *env + length + 1;
}

static int set_up_streams(const int streams[3], bool terminal, struct error *err)
{
    sigset_t none;

    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    signal(SIGPIPE, SIG_DFL);
    if (setsid() < 0 || (terminal && ioctl(streams[0], TIOCSCTTY, 0) < 0))
        return fail_errno(err, "cannot start a session");
    for (int fd = 0; fd <= STDERR_FILENO; fd++) {
        if (dup2(streams[fd], fd) < 0)
            return fail_errno(err, "cannot set up the standard streams");
    }
    return 0;
}

static int switch_user(const struct account *account, struct error *err)
{
    /* Opening /dev/stdout checks the owner of the pipe or terminal behind it. */
    for (int fd = 0; account->uid != 0 && fd <= STDERR_FILENO; fd++) {
        if (fchown(fd, account->uid, (gid_t)-1) < 0)
            return fail_errno(err, "cannot hand over the standard streams");
    }
    if (setgroups(account->group_count, account->groups) < 0 || setgid(account->gid) < 0 ||
        setuid(account->uid) < 0)
        return fail(err, ERROR_BAD_USER, "cannot become user %u: %s", account->uid,
                    strerror(errno));
    return 0;
}

static int fail_workdir(const char *workdir, struct error *err)
{
    return fail(err, ERROR_BAD_WORKDIR, "cannot use the working directory %s: %s", workdir,
                strerror(errno));
}

static int set_workdir_and_user(json_object *request, struct account *account, struct error *err)
{
    const char *user = json_get_text(request, "user");
    const char *workdir = json_get_text(request, "workdir");
    bool make = json_get_flag(request, "make_workdir");
    char from_home[PATH_MAX];

    if (account_of_request(request, account, err) < 0)
        return -1;
    if (json_get_flag(request, "login")) {
        if (!account_resolve(account, workdir ? workdir : "", from_home))
            return fail(err, ERROR_BAD_WORKDIR, "the working directory's path is too long");
        /* A system account's home often does not exist. */
        workdir = workdir || access(from_home, F_OK) == 0 ? from_home : "/";
    }
    if (workdir && make && access(workdir, F_OK) < 0 && account_make_folders(account, workdir) < 0)
        return fail_workdir(workdir, err);
    /* As in container runtimes, a user may start in a folder that only root could enter. */
    if (workdir && chdir(workdir) < 0)
        return fail_workdir(workdir, err);
    return user ? switch_user(account, err) : 0;
}

static int fail_to_execute(const char *name, const char *path, struct error *err)
{
    int cause = errno;
    struct stat info;
    bool exists = stat(path, &info) == 0;

    if (cause == ENOENT && exists)
        return fail(err, ERROR_COMMAND_NOT_FOUND, "cannot run %s: its interpreter is missing",
                    name);
    if (cause == ENOENT || cause == ENOTDIR)
        return fail(err, ERROR_COMMAND_NOT_FOUND, "cannot run %s: command not found", name);
    return fail(err, ERROR_NOT_EXECUTABLE, "cannot run %s: %s", name,
                strerror(exists && S_ISDIR(info.st_mode) ? EISDIR : cause));
}

/* As a shell does, passes over a match that cannot be run, and reports it if there is no other. */
static int search_and_execute(char **argv, char **env, const char *folders, struct error *err)
{
    (void)fail(err, ERROR_COMMAND_NOT_FOUND, "cannot run %s: command not found", argv[0]);
    for (const char *end = ""; *argv[0]; folders = end + 1) {
        char path[PATH_MAX];
        struct stat info;

        end = strchrnul(folders, ':');
        if (snprintf(path, sizeof(path), "%.*s%s%s", (int)(end - folders), folders,
                     end > folders ? "/" : "", argv[0]) < PATH_MAX &&
            stat(path, &info) == 0 && !S_ISDIR(info.st_mode)) {
            execve(path, argv, env);
            fail_to_execute(argv[0], path, err);
        }
        if (!*end)
            break;
    }
    return -1;
}

static int execute(json_object *request, const int streams[3], struct error *err)
{
    bool terminal = json_get(request, "terminal", json_type_object);
    SCOPED_FREE char **argv = string_list(request, "command", 0);
    SCOPED_FREE char **env = string_list(request, "env", DEFAULT_VARIABLES);
    struct account account;

    if (!argv || !argv[0] || !env)
        return fail(err, ERROR_BAD_REQUEST, "cannot read the command and its environment");
    const char *folders = ensure_variable(env, "PATH", DEFAULT_PATH);
    const bool is_login_shell = json_get_flag(request, "login") && login_shell_matches(argv);
    SCOPED_FREE char *shell = is_login_shell ? login_shell_find(folders) : NULL;
    if (shell)
        argv[0] = shell;
    if (shell && strcmp(folders, DEFAULT_PATH) != 0 && login_shell_install_profile() == 0)
        ensure_variable(env, LOGIN_PATH_VARIABLE, folders);
    if (set_up_streams(streams, terminal, err) < 0 ||
        set_workdir_and_user(request, &account, err) < 0)
        return -1;

    ensure_variable(env, "HOME", account.home);
    ensure_variable(env, "HOSTNAME", GUEST_HOSTNAME);
    if (terminal)
        ensure_variable(env, "TERM", "xterm");
    if (json_get_flag(request, "login")) {
        ensure_variable(env, "USER", account_user_name(account.uid));
        ensure_variable(env, "LOGNAME", account_user_name(account.uid));
    }
    if (!strchr(argv[0], '/'))
        return search_and_execute(argv, env, folders, err);
    execve(argv[0], argv, env);
    return fail_to_execute(argv[0], argv[0], err);
}

void launch(json_object *request, const int streams[3], int report)
{
    struct error err = {0};

    execute(request, streams, &err);
    _exit(fd_write_all(report, &err, sizeof(err)) < 0 ? 2 : 1);
}
