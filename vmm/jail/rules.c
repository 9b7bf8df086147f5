/* A build tool: linked with one rule set, it prints the filter as C. Its arguments are the
 * filter's name and the architecture that it is for. */
#include "vmm/jail/rules.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#define API_WITH_KILL_PROCESS 3

static int set_architecture(scmp_filter_ctx context, uint32_t target)
{
    int status = target ? seccomp_arch_remove(context, SCMP_ARCH_NATIVE) : -EINVAL;

    if (status == 0)
        status = seccomp_arch_add(context, target);
    if (status == 0)
        status = seccomp_attr_set(context, SCMP_FLTATR_ACT_BADARCH, SCMP_ACT_KILL_PROCESS);
    return status;
}

static int add_rules(scmp_filter_ctx context, uint32_t target)
{
    int status = set_architecture(context, target);

    for (size_t i = 0; i < rule_set.count && status == 0; i++) {
        const struct rule *rule = &rule_set.rules[i];
        /* libseccomp takes this machine's number, and finds the target's. */
        int number = seccomp_syscall_resolve_name(rule->syscall);
        unsigned count = 0;

        if (number == __NR_SCMP_ERROR) {
            fprintf(stderr, "no architecture has a system call %s\n", rule->syscall);
            return -EINVAL;
        }
        if (seccomp_syscall_resolve_name_arch(target, rule->syscall) < 0)
            continue;
        while (count < ARRAY_LEN(rule->conditions) && rule->conditions[count].op != 0)
            count++;
        status = seccomp_rule_add_array(context, rule->action, number, count, rule->conditions);
    }
    return status;
}

static void print_filter(const char *name, FILE *bpf)
{
    struct sock_filter step;

    printf("#include \"vmm/jail/seccomp.h\"\n\nstatic const struct sock_filter code[] = {\n");
    rewind(bpf);
    while (fread(&step, sizeof(step), 1, bpf) == 1)
        printf("    {%#x, %u, %u, %#x},\n", step.code, step.jt, step.jf, step.k);
    printf("};\n\nconst struct seccomp_filter seccomp_%s = {code, ARRAY_LEN(code)};\n", name);
}

int main(int argc, char **argv)
{
    /* Set the API level, or libseccomp would probe the build machine's kernel, which fails under an
     * emulator. */
    scmp_filter_ctx context =
        seccomp_api_set(API_WITH_KILL_PROCESS) == 0 ? seccomp_init(rule_set.otherwise) : NULL;
    FILE *bpf = tmpfile();

    if (argc != 3 || !context || !bpf) {
        fprintf(stderr, "%s: cannot start compiling the filter\n", argv[0]);
        return 1;
    }
    int status = add_rules(context, seccomp_arch_resolve_name(argv[2]));
    if (status == 0)
        status = seccomp_export_bpf(context, fileno(bpf));
    if (status == 0)
        print_filter(argv[1], bpf);
    else
        fprintf(stderr, "%s: %s\n", argv[0], strerror(-status));
    seccomp_release(context);
    fclose(bpf);
    return status != 0 || fflush(stdout) != 0;
}
