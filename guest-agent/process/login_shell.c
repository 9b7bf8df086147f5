#include "guest-agent/process/login_shell.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/protocol/login_path.h"

#define BASH "/bin/bash"

bool login_shell_matches(char *const *argv)
{
    if (strcmp(argv[0], BASH) != 0)
        return false;
    for (argv++; *argv && **argv == '-'; argv++) {
        if (!strcmp(*argv, "-l") || !strcmp(*argv, "--login"))
            return true;
    }
    return false;
}

char *login_shell_find(const char *path)
{
    static const char *const names[] = {"bash", "sh"};
    SCOPED_FREE char *folders = text_format("/bin:%s:", path);

    for (size_t i = 0; i < ARRAY_LEN(names); i++) {
        for (const char *at = folders, *end; (end = strchr(at, ':')); at = end + 1) {
            SCOPED_FREE char *program = text_format("%.*s/%s", (int)(end - at), at, names[i]);

            if (access(program, X_OK) == 0)
                return TAKE(program);
        }
    }
    return text_copy(BASH);
}

/* The file gets its name once it is whole, since other shells may be starting. */
int login_shell_install_profile(void)
{
    static const char script[] = LOGIN_PATH_SCRIPT "\n";

    if (access(LOGIN_PATH_FILE, F_OK) == 0)
        return 0;
    SCOPED_FREE char *staged = text_format(LOGIN_PATH_FILE ".%d", getpid());
    SCOPED_FD int fd = open(staged, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);
    if (fd >= 0 && fd_write_all(fd, script, strlen(script)) == 0)
        return rename(staged, LOGIN_PATH_FILE);
    unlink(staged);
    return -1;
}
