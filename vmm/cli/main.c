/* The mayfly command: finds the subcommand, runs it, and prints its error. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "vmm/base/usage.h"
#include "vmm/base/version.h"
#include "vmm/cli/command.h"

/* Resets process state inherited from the caller. If a standard descriptor were closed, the next
 * file opened would take its number. If SIGCHLD were ignored, children's exit statuses would be
 * lost. */
static int reset_inherited_state(struct error *err)
{
    struct rlimit files;

    for (int fd = 0; fd <= STDERR_FILENO; fd++) {
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) != fd)
            return fail_errno(err, "cannot open /dev/null");
    }
    signal(SIGCHLD, SIG_DFL);

    /* Raise the soft limit. It also caps the descriptors in flight over Unix sockets, counted
     * across all of this user's processes. */
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
    return 0;
}

static int print_help(void)
{
    printf("Usage: mayfly COMMAND [options]\n\n"
           "Runs untrusted code in a microVM that is thrown away afterwards. The guest has no\n"
           "network card, no shared folder and no credential.\n\n"
           "'mayfly COMMAND --help' lists a command's options, with examples.\n");
    usage_print_title("Commands");
    for (const struct command *const *command = commands; *command; command++)
        usage_print_row((*command)->name, (*command)->summary);
    usage_begin_options();
    usage_print_option('V', "version", NULL, "print the version");
    usage_print_title("Environment");
    usage_print_row("MAYFLY_HOME", "the state folder (~/.local/share/mayfly)");
    usage_print_row("MAYFLY_ENGINE", "stands for --engine");
    usage_print_row("MAYFLY_CONNECT", "stands for --connect, but does not choose the engine");
    usage_print_row("MAYFLY_POLICY", "stands for --policy");
    usage_print_row("MAYFLY_AUDIT", "stands for --audit");
    usage_print_title("Examples");
    usage_print_examples("# See what works on this host\n"
                         "mayfly doctor\n"
                         "# Run a command in a new VM\n"
                         "mayfly run -- uname -a\n");
    return 0;
}

static int run_command(int argc, char **argv, struct error *err)
{
    struct suggestion word = {argv[0], .length = strlen(argv[0])};

    for (const struct command *const *command = commands; *command; command++) {
        if (!strcmp(argv[0], (*command)->name))
            return (*command)->main(argc, argv, err);
        suggestion_offer(&word, (*command)->name);
    }
    suggestion_offer(&word, "--help");
    suggestion_offer(&word, "--version");
    if (*argv[0] != '-')
        return usage_fail_unknown("command", &word, "", err);
    word.length = strcspn(argv[0], "=");
    if (word.best && *word.best == '-')
        return usage_fail_option(&word, "", err);
    return fail(err, ERROR_BAD_USAGE, "a command must come before %.*s: 'mayfly --help' lists them",
                (int)word.length, argv[0]);
}

/* mayfly help [COMMAND [ACTION]]. An ACTION after `run` is refused, because `run` would execute it
 * as a command. */
static int help(char **topic, struct error *err)
{
    static char option[] = "--help";

    if (!topic[0] || usage_is_help(topic[0]))
        return print_help();
    if (!topic[1])
        return run_command(2, (char *[]){topic[0], option, NULL}, err);
    if (!strcmp(topic[0], "run") || *topic[1] == '-')
        return fail(err, ERROR_BAD_USAGE, "'%s' is not an action of 'mayfly %s'", topic[1],
                    topic[0]);
    return run_command(3, (char *[]){topic[0], topic[1], option, NULL}, err);
}

static int dispatch(int argc, char **argv, struct error *err)
{
    if (argc < 2)
        return fail(err, ERROR_BAD_USAGE, "no command given: 'mayfly --help' lists them");
    if (usage_is_help(argv[1]))
        return print_help();
    if (!strcmp(argv[1], "help"))
        return help(argv + 2, err);
    if (!strcmp(argv[1], "--version") || !strcmp(argv[1], "-V") || !strcmp(argv[1], "version"))
        return puts("mayfly " MAYFLY_VERSION) < 0;
    return run_command(argc - 1, argv + 1, err);
}

int main(int argc, char **argv)
{
    struct error err = {0};
    int status = reset_inherited_state(&err);

    if (status == 0)
        status = dispatch(argc, argv, &err);
    /* Some file systems report a failed write only when the file is closed. */
    if (status >= 0 && (fflush(stdout) != 0 || ferror(stdout) || fclose(stdout) != 0))
        status = fail_errno(&err, "cannot write to standard output");
    if (status >= 0)
        return status;
    fprintf(stderr, "mayfly: %s\n", err.message);
    return EXIT_MAYFLY;
}
