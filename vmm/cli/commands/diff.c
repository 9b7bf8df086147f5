/* mayfly diff: prints a patch of what has changed in a sandbox since it was copied in. */
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/cli/command.h"
#include "vmm/cli/run_console.h"
#include "vmm/sandbox/store.h"

/* With --json the patch is held in memory, as the result's "stdout". */
#define JSON_PATCH_MAX (128 * MIB)

struct printer {
    struct tree_sink sink;
    struct buffer *held; /* or NULL, to print */
    bool is_terminal;
    unsigned char last; /* the last byte that the terminal was sent */
};

static int check_size(struct tree_sink *sink, const struct tree_entry *entry, struct error *err)
{
    if (CONTAINER_OF(sink, struct printer, sink)->held && entry->size > JSON_PATCH_MAX)
        return fail(err, ERROR_TOO_LARGE, "the patch is over 128M: leave out --json");
    return 0;
}

/* The guest's control characters could hide lines from a reader. They are shown as ^X, and those
 * that UTF-8 has after 0xc2 as an inverted question mark. */
static void append_shown(struct printer *printer, struct buffer *shown, const unsigned char *bytes,
                         size_t size)
{
    for (size_t i = 0; i < size; i++) {
        const unsigned char byte = bytes[i];

        if ((byte < ' ' && byte != '\n' && byte != '\t') || byte == 0x7f)
            buffer_printf(shown, "^%c", byte ^ 0x40);
        else if (printer->last == 0xc2 && byte >= 0x80 && byte < 0xa0)
            buffer_append(shown, "\xbf", 1);
        else
            buffer_append(shown, &byte, 1);
        printer->last = byte;
    }
}

/* A patch has no NUL, and so no hole. */
static int print_data(struct tree_sink *sink, const void *data, uint64_t size, struct error *err)
{
    struct printer *printer = CONTAINER_OF(sink, struct printer, sink);
    SCOPED_BUFFER struct buffer shown = {0};

    if (printer->held) {
        buffer_append(printer->held, data, size);
        return 0;
    }
    if (printer->is_terminal)
        append_shown(printer, &shown, data, size);
    if (fd_write_all(STDOUT_FILENO, shown.data ? shown.data : data,
                     shown.data ? shown.size : size) < 0)
        return fail_errno(err, "cannot print it");
    return 0;
}

static int diff(struct run_options *options, struct sandbox_entry *entry, struct printer *printer,
                struct sandbox_result *result, struct error *err)
{
    const size_t length = strcspn(options->operand, ":");
    SCOPED_FREE char *sandbox = text_copy_n(options->operand, length);
    const char *path = options->operand[length] ? options->operand + length + 1 : "";
    struct sandbox_request *request = &options->request;

    options->no_stdin = true;
    request->within = entry;
    if (store_find(entry, sandbox, err) < 0 || run_console_prepare(options, err) < 0)
        return -1;
    struct copy_path *output = &options->copy_paths[options->copy_path_count++];
    if (copy_path_inline(output, *path ? path : ".", (struct inline_file){.sink = &printer->sink},
                         err) < 0)
        return -1;
    output->patch = *path ? PATCH_OF_GUEST_PATH : PATCH_OF_PROJECT;
    request->outputs = output;
    request->output_count = 1;
    printer->held = options->json ? &result->process.outputs[0].bytes : NULL;
    run_console_within(options, result);
    return 0;
}

static int diff_main(const struct command *command, char **argv, struct error *err)
{
    SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;
    SCOPED_RUN_OPTIONS struct run_options options = RUN_OPTIONS_INIT;
    SCOPED_RESULT struct sandbox_result result = {0};
    struct printer printer = {.sink = {check_size, print_data, check_size},
                              .is_terminal = isatty(STDOUT_FILENO)};

    sandbox_result_init(&result);
    if (run_options_parse(&options, command, FOR_CP, argv, err) < 0 ||
        (!options.help && diff(&options, &entry, &printer, &result, err) < 0))
        sandbox_result_fail(&result, STATUS_ERROR, err);
    return options.help ? 0 : run_console_report(&options, &result);
}

const struct command command_diff = {
    .name = "diff",
    .summary = "print what changed in a sandbox, as a patch",
    .usage = "[options] SANDBOX[:PATH]",
    .description =
        "Prints a patch for 'git apply', against what was copied in by --in or 'mayfly cp'. It\n"
        "honours .gitignore. PATH chooses one of several folders, or a part of one. A link that\n"
        "leads out of the folder, and Git's own data, are skipped.\n",
    .examples = "# Bring a sandbox's work back to the folder that was copied in\n"
                "mayfly diff work >work.patch\n"
                "git -C project apply ../work.patch\n",
    .operands_min = 1,
    .operands_max = 1,
    .needs = "a SANDBOX",
    .main = diff_main,
};
