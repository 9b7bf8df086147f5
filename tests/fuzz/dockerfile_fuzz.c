/* A Dockerfile, then a NUL and a .dockerignore. A refusal names a line that the file has. What is
 * accepted is expanded and applied as the builder would, and its ONBUILDs read back. */
#include "tests/fuzz/fuzz.h"
#include "vmm/base/memory.h"
#include "vmm/image/build/dockerfile_check.h"
#include "vmm/image/build/dockerignore.h"
#include "vmm/image/build/flags.h"
#include "vmm/image/build/stage_settings.h"

/* Leaves a part of the bound, so that no input is slow. */
#define STEPS_LEFT 200000

static void expand_all(const struct instruction *instruction, const struct expander *expander)
{
    struct error err = {0};
    SCOPED_JSON json_object *flags = flags_read(instruction, expander, &err);

    for (size_t i = 0; instruction_word(instruction, i); i++) {
        json_object *heredoc = instruction_heredoc(instruction, instruction_word(instruction, i));

        free(heredoc ? expand_document(expander, json_get_text(heredoc, "content"), &err)
                     : expand_word(expander, instruction_word(instruction, i), &err));
    }
    if (!flags)
        refused(&err, ERROR_NONE);
}

static void evaluate(const struct dockerfile *file)
{
    SCOPED(stage_settings_free) struct stage_settings settings;
    uint64_t steps = EXPANSION_STEPS_MAX - STEPS_LEFT;

    stage_settings_init(&settings, json_new_object(), NULL);
    const struct expander expander = {settings.variables, file->escape ?: '\\', .steps = &steps};
    for (size_t i = 0; i < file->count; i++) {
        const struct instruction *each = &file->instructions[i];
        SCOPED_DOCKERFILE struct dockerfile trigger = {0};
        struct error err = {0};

        require(i == 0 || each->line > each[-1].line);
        if (each->kind == INSTRUCTION_ONBUILD &&
            dockerfile_parse_trigger(&trigger, instruction_word(each, 0), &err) < 0)
            refused(&err, ERROR_NONE);
        if (each->kind == INSTRUCTION_FROM || each->kind == INSTRUCTION_RUN ||
            each->kind == INSTRUCTION_COPY || each->kind == INSTRUCTION_ADD)
            expand_all(each, &expander);
        else if (stage_settings_apply(&settings, each, &expander, &(struct argument_sources){0},
                                      &err) < 0)
            refused(&err, ERROR_NONE);
    }
}

/* Whatever is below a folder that the walk would skip is ignored too. */
static bool read_rules(struct input text)
{
    static const char *const names[] = {"a", "b.go", "c", ".git"};
    SCOPED(dockerignore_free) struct dockerignore ignore = {0};
    struct error err = {0};

    if (dockerignore_parse(&ignore, text.size ? (const char *)text.data : "", text.size, &err) < 0)
        return refused(&err, ERROR_NONE);
    SCOPED_FREE struct ignore_state *state = dockerignore_enter(&ignore, NULL, NULL);
    for (size_t i = 0; i < ARRAY_LEN(names); i++) {
        SCOPED_FREE struct ignore_state *parent = state;

        state = dockerignore_enter(&ignore, parent, names[i]);
        require(state->is_ignored || !parent->is_ignored || parent->may_keep_below);
    }
    return true;
}

bool fuzz_one(struct input *input)
{
    const struct input text = take_text(input);
    SCOPED_DOCKERFILE struct dockerfile file = {0};
    struct error err = {0};
    size_t lines = 1;

    if (dockerfile_parse(&file, text.size ? (const char *)text.data : "", text.size, &err) == 0) {
        evaluate(&file);
        return read_rules(*input);
    }
    for (size_t i = 0; i < text.size; i++)
        lines += text.data[i] == '\n';
    if (!strncmp(err.message, "line ", strlen("line ")))
        require(strtoul(err.message + strlen("line "), NULL, 10) - 1 < lines);
    return refused(&err, ERROR_NONE);
}

void fuzz_seed(void)
{
    static const char *const texts[] = {
        "# syntax=docker/dockerfile:1\nARG V=1.2.3 W\nFROM --platform=$BUILDPLATFORM a:${V%.*} AS "
        "b\n"
        "ENV A=\"x y\" B='$A' \\\n # comment\n  C=${A:-z}\nENV D ${A//x/y} ${A##*x} ${A:+1}\n"
        "LABEL \"a b\"=c\nEXPOSE 80 53/udp 1-3\nVOLUME [\"/v\"]\nUSER a:b\nWORKDIR w\n",
        "FROM a\nRUN --mount=type=cache,target=/c,mode=0700 --mount=type=secret,id=s,required \\\n"
        " --mount=from=b,src=/,dst=m,rw --mount=type=tmpfs,target=/t,size=1m --network=none x\n"
        "RUN <<A cat && <<-'B' cat\n$a\nA\n\tb\n\tB\nCOPY --chmod=u+x --link <<C d /\n${e?}\nC\n",
        "\xef\xbb\xbf#escape=`\r\nfrom a\r\nshell [\"s\"]\r\ncmd a `\r\n b\r\nENTRYPOINT "
        "[\"e\"]\r\n"
        "HEALTHCHECK --interval=1m5s --retries=2 CMD c\nSTOPSIGNAL SIGINT\nMAINTAINER m\n"
        "ONBUILD ADD --chown=1:2 https://h/f <<E /\ne\nE\n",
    };
    static const char rules[] = "# comment\n**/*.go\n/a/*/c/**\n!a/b.go/c/.git\n[a-c]?\n";

    for (size_t i = 0; i < ARRAY_LEN(texts); i++) {
        seed_bytes(texts[i], strlen(texts[i]) + 1);
        seed_bytes(rules, strlen(rules));
        seed_end();
    }
}
