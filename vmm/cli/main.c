/* The mayfly command: finds the subcommand, runs it, and prints its error. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "vmm/base/suggest.h"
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
           "'mayfly COMMAND --help' lists a command's options, with examples.\n\nCommands:\n");
    for (const struct command *const *command = commands; *command; command++)
        help_print_row((*command)->name, (*command)->summary);
    printf("\nOptions, with their defaults:\n");
    help_print_row("-h, --help", "print the help");
    help_print_row("-V, --version", "print the version");
    printf("\nEnvironment:\n");
    help_print_row("MAYFLY_HOME", "the state folder (~/.local/share/mayfly)");
    help_print_row("MAYFLY_ENGINE", "stands for --engine");
    help_print_row("MAYFLY_CONNECT", "stands for --connect, but does not choose the engine");
    help_print_row("MAYFLY_POLICY", "stands for --policy");
    help_print_row("MAYFLY_AUDIT", "stands for --audit");
    printf("\nExamples:\n"
           "  # See what works on this host\n"
           "  mayfly doctor\n"
           "  # Run a command in a new VM\n"
           "  mayfly run -- uname -a\n");
    return 0;
}

static int run_command(char **argv, struct error *err)
{
    static const struct command mayfly = {"", .actions = commands, .action_noun = "command"};

    if (!argv[1] || *argv[1] != '-')
        return command_dispatch(&mayfly, argv, err);

    struct suggestion word = {argv[1], .length = strcspn(argv[1], "=")};
    suggestion_offer(&word, "--help");
    suggestion_offer(&word, "--version");
    if (word.best)
        return fail(err, ERROR_BAD_USAGE, "unknown option %.*s: did you mean %s?", (int)word.length,
                    argv[1], word.best);
    return fail(err, ERROR_BAD_USAGE, "a command must come before %.*s: 'mayfly --help' lists them",
                (int)word.length, argv[1]);
}

/* mayfly help [COMMAND [ACTION]]. Only a command with actions gets the second word: another one
 * might take it for something to run. */
static int help(char **argv, struct error *err)
{
    static char option[] = "--help";
    char **topic = argv + 2;

    if (!topic[0] || option_is_help(topic[0]))
        return print_help();
    if (!topic[1])
        return run_command((char *[]){argv[0], topic[0], option, NULL}, err);
    for (const struct command *const *command = commands; *command; command++) {
        if (!strcmp(topic[0], (*command)->name) && (!(*command)->actions || *topic[1] == '-'))
            return fail(err, ERROR_BAD_USAGE, "'%s' is not an action of 'mayfly %s'", topic[1],
                        topic[0]);
    }
    return run_command((char *[]){argv[0], topic[0], topic[1], option, NULL}, err);
}

static int dispatch(int argc, char **argv, struct error *err)
{
    const char *word = argc > 1 ? argv[1] : "";

    if (option_is_help(word))
        return print_help();
    if (!strcmp(word, "help"))
        return help(argv, err);
    if (!strcmp(word, "--version") || !strcmp(word, "-V") || !strcmp(word, "version"))
        return puts("mayfly " MAYFLY_VERSION) < 0;
    return run_command(argc > 1 ? argv : (char *[]){NULL, NULL}, err);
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
