/* The Dockerfile parser, its variables and flags, and .dockerignore. */
#include <fnmatch.h>
#include <sys/stat.h>

#include "tests/unit/unit.h"
#include "vmm/base/memory.h"
#include "vmm/image/build/dockerfile_check.h"
#include "vmm/image/build/dockerignore.h"
#include "vmm/image/build/file_mode.h"

/* "LINE KIND FLAG... [WORD]... {HERE-DOCUMENT}..." for each instruction after the first. */
static char *outline(const char *text, size_t size)
{
    SCOPED_DOCKERFILE struct dockerfile file = {0};
    SCOPED_BUFFER struct buffer out = {0};
    struct error err;

    if (dockerfile_parse(&file, text, size, &err) < 0)
        return text_copy(err.message);
    for (const struct instruction *each = file.instructions + 1;
         each < file.instructions + file.count; each++) {
        buffer_printf(&out, "%s%u %s%s", out.size ? "; " : "", each->line,
                      instruction_name(each->kind), each->is_exec ? "!" : "");
        for (size_t i = 0; i < json_length(each->flags); i++)
            buffer_printf(&out, " %s", json_text(json_object_array_get_idx(each->flags, i)));
        for (size_t i = 0; instruction_word(each, i); i++)
            buffer_printf(&out, " [%s]", instruction_word(each, i));
        for (size_t i = 0; i < json_length(each->heredocs); i++) {
            json_object *heredoc = json_object_array_get_idx(each->heredocs, i);
            buffer_printf(&out, " %s{%s}", json_get_flag(heredoc, "expands") ? "$" : "",
                          json_get_text(heredoc, "content"));
        }
    }
    return TAKE(out.data);
}

static const char *const parsed[][2] = {
    {"run a \\\n\n  # comment\n  b \\ \t\n c\nRUN d", "2 RUN [a   b  c]; 7 RUN [d]"},
    {"RUN a \\\\\nRUN b # kept\n\tRUN c \\", "2 RUN [a \\\\]; 3 RUN [b # kept]; 4 RUN [c]"},
    {"CMD [\"a\", \"b\\n\"]\nCMD ['a']\nCMD [ -f a ]\nCMD []",
     "2 CMD! [a] [b\n]; 3 CMD [['a']]; 4 CMD [[ -f a ]]; 5 CMD!"},
    {"ENV a=1 b=\"2 3\" c= d=\\ 4=5\nENV e  6 \"7\"",
     "2 ENV [a] [1] [b] [\"2 3\"] [c] [] [d] [\\ 4=5]; 3 ENV [e] [6 \"7\"]"},
    {"FROM --platform=$P b as Two\nCOPY --from=0 --link -- --a 'b c' d",
     "2 FROM platform=$P [b] [two]; 3 COPY from=0 link [--a] ['b c'] [d]"},
    {"RUN <<A cat && cat <<-\"B\">f\n# a\n\nb \\\nA\n\t\tc\n\tB\nUSER u",
     "2 RUN [<<A cat && cat <<-\"B\">f] ${# a\n\nb \\\n} {c\n}; 9 USER [u]"},
    {"RUN echo '<<A' \"b <<B\" $((1 << 2)) <<<c\nCMD a <<B",
     "2 RUN [echo '<<A' \"b <<B\" $((1 << 2)) <<<c]; 3 CMD [a <<B]"},
    {"COPY << A /a\n A\nA\nONBUILD RUN <<B\nb\nB",
     "2 COPY [<< A] [/a] ${ A\n}; 5 ONBUILD [RUN <<B\nb\nB]"},
    {"HEALTHCHECK none\nHEALTHCHECK --retries=2 cmd [\"a\"]",
     "2 HEALTHCHECK; 3 HEALTHCHECK! retries=2 [a]"},
    {"# escape=`\nWORKDIR a b\\\nc", "3 WORKDIR [a bc]"},
    {"RUN --mount=type=$T,target=/a --mount=type=cache,id=$I,mode=$M,target=$D a",
     "2 RUN mount=type=$T,target=/a mount=type=cache,id=$I,mode=$M,target=$D [a]"},
};

static void instructions_are_split_as_docker_does(UNUSED void **state)
{
    for (size_t i = 0; i < ARRAY_LEN(parsed); i++) {
        SCOPED_FREE char *text = text_format("FROM a\n%s", parsed[i][0]);
        SCOPED_FREE char *got = outline(text, strlen(text));

        assert_string_equal(got, parsed[i][1]);
    }
    const char *text =
        "#!x\n# syntax = docker.io/docker/dockerfile:1\n#ESCAPE=`\nFROM a\nRUN b\\`\nc";
    SCOPED_FREE char *got = outline(text, strlen(text));
    assert_string_equal(got, "5 RUN [b\\c]");
}

static void a_file_from_windows_reads_the_same(UNUSED void **state)
{
    for (size_t i = 0; i < 2 * ARRAY_LEN(parsed); i++) {
        SCOPED_FREE char *clean = text_format("FROM a\n%s\n", parsed[i / 2][0]);
        SCOPED_BUFFER struct buffer text = {0};
        const size_t width = 1 + i % 2;

        buffer_printf(&text, width == 1 ? "\xef\xbb\xbf" : "\xff\xfe");
        for (const char *at = clean; *at; at++) {
            buffer_append(&text, "\r", *at == '\n' ? width : 0);
            buffer_append(&text, (char[]){*at, 0}, width);
        }
        SCOPED_FREE char *got = outline(text.data, text.size);
        assert_string_equal(got, parsed[i / 2][1]);
    }
}

static void a_refusal_names_its_line(UNUSED void **state)
{
    static const char *const cases[][2] = {
        {"COPPY a b", "'COPPY' is not an instruction (did you mean COPY?)"},
        {"RUN", "RUN needs a command"},
        {"RUN []", "RUN needs a command"},
        {"CMD [1]", "only strings"},
        {"SHELL bash -c", "SHELL needs a JSON array"},
        {"COPY a", "COPY needs SOURCE... DESTINATION"},
        {"COPY a <<B\nB", "cannot be a here-document"},
        {"COPY https://h/a b", "use ADD"},
        {"COPY --parents a b", "COPY --parents: it is not supported"},
        {"COPY --chown a b c", "needs a value"},
        {"COPY --from= a b", "it is empty"},
        {"COPY --chmod=8 a b", "is not a mode"},
        {"COPY --link --link a b", "given twice"},
        {"ADD --from=a b c", "ADD --from: it is not supported"},
        {"ADD https://h/a.git#v1 b", "Git repository"},
        {"ADD --checksum=md5:1 https://h/a b", "sha256:"},
        {"RUN --mount=type=ssh a", "'ssh' is not supported"},
        {"RUN --mount=type=cache a", "needs a target"},
        {"RUN --mount=type=cache,target=$A,from=b a", "'from' is not supported for a cache"},
        {"RUN --mount=taget=/a a", "'taget' is not an option"},
        {"RUN --network=host a", "'host' is not supported"},
        {"RUN --security=insecure a", "'insecure' is not supported"},
        {"RUN <<A\nb\n A", "no line of 'A' ends"},
        {"ENV a", "'a' is not NAME=VALUE"},
        {"ENV a=1 b", "'b' is not NAME=VALUE"},
        {"ENV =1", "a name is empty"},
        {"ENV a=\"1", "not closed"},
        {"ENV a=${b", "has no '}'"},
        {"ENV a=${b:1:2}", "modifier in '${b:1' is not supported"},
        {"EXPOSE 65536", "is not PORT"},
        {"STOPSIGNAL SIGNONE", "is not a signal"},
        {"HEALTHCHECK a", "NONE, or CMD"},
        {"ONBUILD FROM a", "FROM cannot follow ONBUILD"},
        {"ONBUILD RUN --device=a b", "RUN --device: it is not supported"},
        {"FROM a b", "IMAGE [AS NAME]"},
        {"FROM a AS 1", "not a stage's name"},
        {"FROM a AS FIRST", "line 1 has a stage named 'first'"},
    };

    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        SCOPED_FREE char *text = text_format("FROM a AS first\nRUN \\\n b\n%s\n", cases[i][0]);
        SCOPED_FREE char *got = outline(text, strlen(text));

        assert_contains(got, cases[i][1]);
        assert_memory_equal(got, "line 4: ", strlen("line 4: "));
    }
    static const char *const whole[][2] = {
        {"", "it has no FROM"},
        {"ENV a=1\nFROM a", "line 1: only ARG may come before"},
        {"# syntax=example/other\nFROM a", "line 1: the syntax 'example/other' is not supported"},
        {"# escape=x\nFROM a", "line 1: the escape"},
    };
    for (size_t i = 0; i < ARRAY_LEN(whole); i++) {
        SCOPED_FREE char *got = outline(whole[i][0], strlen(whole[i][0]));

        assert_contains(got, whole[i][1]);
    }
}

static void limits_hold(UNUSED void **state)
{
    static const struct {
        const char *start, *repeated;
        size_t count;
        const char *refusal;
    } cases[] = {
        {"", "USER a\n", DOCKERFILE_INSTRUCTIONS_MAX, "more than 4096 instructions"},
        {"", "FROM a\n", DOCKERFILE_STAGES_MAX, "more than 256 stages"},
        {"", "\n", DOCKERFILE_SIZE_MAX, "larger than 4M"},
        {"ENV a=", "${b:-", EXPANSION_DEPTH_MAX + 1, "nest more than 32 deep"},
        {"RUN ", "--mount=target=a ", INSTRUCTION_FLAGS_MAX + 1, "more than 64 flags"},
    };

    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        SCOPED_BUFFER struct buffer text = {0};

        buffer_printf(&text, "FROM a\n%s", cases[i].start);
        for (size_t j = 0; j < cases[i].count; j++)
            buffer_append(&text, cases[i].repeated, strlen(cases[i].repeated));
        SCOPED_FREE char *got = outline(text.data, text.size);
        assert_contains(got, cases[i].refusal);
    }
}

static char *expanded(const char *word, const char *value, bool is_document)
{
    SCOPED_JSON json_object *variables = json_new_object();
    const struct expander expander = {variables, '\\', .steps = &(uint64_t){0}};
    struct error err = {0};

    json_set_text(variables, "v", value);
    json_set_text(variables, "empty", "");
    return (is_document ? expand_document : expand_word)(&expander, word, &err)
               ?: text_copy(err.message);
}

static void variables_are_expanded(UNUSED void **state)
{
    static const char *const cases[][2] = {
        {"$v ${v}_ $v_ $ $1", "a.b.c a.b.c_  $ "},
        {"'$v' \"$v\" \\$v \"\\$v\\n\\\"\" \\n'\\'", "$v a.b.c $v $v\\n\" n\\"},
        {"${v:-x} ${empty:-x} ${empty-x} ${no-x} ${no:-${v}'}'}", "a.b.c x  x a.b.c}"},
        {"${v:+x},${empty:+x},${empty+x},${no+x}", "x,,x,"},
        {"${v#*.} ${v##*.} ${v%.*} ${v%%.*} ${v#x} ${v#?} ${v#'*'}",
         "b.c c a.b a a.b.c .b.c a.b.c"},
        {"${v/./-} ${v//./-} ${v//.} ${v/.*/$v} ${v//?/x}", "a-b.c a-b-c abc aa.b.c xxxxx"},
        {"${v:?no} ${empty?no} ${v:-${no?}}", "a.b.c  a.b.c"},
        {"${empty:?say $v}", "empty: say a.b.c"},
        {"${no?}", "no: it needs a value"},
    };

    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        SCOPED_FREE char *got = expanded(cases[i][0], "a.b.c", false);

        assert_string_equal(got, cases[i][1]);
    }
    SCOPED_FREE char *document = expanded("'$v' \"\\$v\\n\\\\\n", "1", true);
    assert_string_equal(document, "'1' \"$v\\n\\\n");

    SCOPED_FREE char *large = text_format("%*s", (int)EXPANDED_SIZE_MAX, "");
    SCOPED_FREE char *doubled = expanded("$v$v", large, false);
    assert_contains(doubled, "over 1M once expanded");
}

static char *random_text(uint64_t *seed, const char *letters)
{
    char text[8] = "";

    for (size_t i = next_random(seed) % sizeof(text); i-- > 0;)
        text[i] = letters[next_random(seed) % strlen(letters)];
    return text_copy(text);
}

static void trimming_agrees_with_fnmatch(UNUSED void **state)
{
    static const char *const signs[] = {"#", "##", "%", "%%"};
    uint64_t seed = 1;

    for (size_t i = 0; i < 4000; i++) {
        SCOPED_FREE char *value = random_text(&seed, "ab");
        SCOPED_FREE char *pattern = random_text(&seed, "ab**?");
        SCOPED_FREE char *word = text_format("${v%s%s}", signs[i % 4], pattern);
        SCOPED_FREE char *got = expanded(word, value, false);
        const bool from_end = i % 4 >= 2;
        const size_t size = strlen(value);
        size_t cut = 0;

        for (size_t length = 0; length <= size; length++) {
            SCOPED_FREE char *end = text_copy_n(value + (from_end ? size - length : 0), length);

            if (fnmatch(pattern, end, 0) != 0)
                continue;
            cut = length;
            if (i % 2 == 0)
                break;
        }
        SCOPED_FREE char *expected = text_copy_n(value + (from_end ? 0 : cut), size - cut);
        assert_string_equal(got, expected);
    }
}

static void steps_need_no_text(UNUSED void **state)
{
    SCOPED_DOCKERFILE struct dockerfile file = {0};
    const char *const words[] = {"it's", "b", NULL};
    struct error err;

    assert_non_null(dockerfile_add(&file, INSTRUCTION_FROM, NULL, words + 1, false, &err));
    const struct instruction *added = dockerfile_add(
        &file, INSTRUCTION_COPY, (const char *const[]){"chmod=755", NULL}, words, true, &err);
    assert_string_equal(added->text, "COPY --chmod=755 it's b");
    assert_null(dockerfile_add(&file, INSTRUCTION_USER, NULL, words, false, &err));
    assert_contains(err.message, "USER needs");
}

static void modes_change_as_with_chmod(UNUSED void **state)
{
    static const struct {
        const char *text;
        mode_t before, after;
    } cases[] = {
        {"0755", 0600, 0755},         {"4711", S_IFDIR, S_IFDIR | 04711},
        {"+x", 0640, 0751},           {"u=rwX,go=rX", 0600, 0644},
        {"u=rwX,go=rX", 0700, 0755},  {"a+X", S_IFDIR, S_IFDIR | 0111},
        {"g=u,o-rwx+t", 0607, 01660}, {"u+s,g=", 0775, 04705},
    };
    static const char *const bad[] = {"", "8", "17777", "u", "u+x,", "x", "u+y", "a=r w"};

    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        mode_t mode = cases[i].before;

        assert_true(file_mode_apply(cases[i].text, &mode));
        assert_int_equal(mode, cases[i].after);
    }
    for (size_t i = 0; i < ARRAY_LEN(bad); i++)
        assert_false(file_mode_apply(bad[i], &(mode_t){0}));
}

/* As the packer walks: it does not enter a folder in which nothing can be kept. */
static bool is_kept(const char *rules, const char *path)
{
    SCOPED(dockerignore_free) struct dockerignore ignore = {0};
    SCOPED_FREE char *names = text_copy(path);
    struct error err;

    assert_int_equal(dockerignore_parse(&ignore, rules, strlen(rules), &err), 0);
    SCOPED_FREE struct ignore_state *state = dockerignore_enter(&ignore, NULL, NULL);
    for (char *rest = names; rest && (!state->is_ignored || state->may_keep_below);) {
        SCOPED_FREE struct ignore_state *parent = state;

        state = dockerignore_enter(&ignore, parent, strsep(&rest, "/"));
    }
    return !state->is_ignored;
}

static void the_last_rule_that_matches_decides(UNUSED void **state)
{
    static const char *const cases[][3] = {
        /* The rules, a path that is kept, and one that is not */
        {"a", "b/a", "a/b"},
        {"\xef\xbb\xbf /./a/ \r\n#b\r\n", "#b", "a"},
        {"*/t*", "a/b/t1", "a/t1"},
        {"**/*.go", "a.go2", "a/b/c.go"},
        {"**/*.go", "go", "c.go"},
        {"**.go", "go", "a/c.go"},
        {"a/**", "a", "a/b"},
        {"a/**/d", "a/b/e", "a/d"},
        {"*.md\n!R*.md\nR-secret.md", "R1.md", "R-secret.md"},
        {"*\n! a/b/c", "a/b/c/d", "a/b/d"},
        {"a\n!**/keep", "a/b/keep", "a/b/other"},
        {"!a/b\na", "b", "a/b"},
        {"[a-c]?\n\\*\n../d", "d", "*"},
    };

    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        if (!is_kept(cases[i][0], cases[i][1]) || is_kept(cases[i][0], cases[i][2]))
            assert_string_equal(cases[i][0], "rules that decide rightly");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(instructions_are_split_as_docker_does),
        cmocka_unit_test(a_file_from_windows_reads_the_same),
        cmocka_unit_test(a_refusal_names_its_line),
        cmocka_unit_test(limits_hold),
        cmocka_unit_test(variables_are_expanded),
        cmocka_unit_test(trimming_agrees_with_fnmatch),
        cmocka_unit_test(steps_need_no_text),
        cmocka_unit_test(modes_change_as_with_chmod),
        cmocka_unit_test(the_last_rule_that_matches_decides),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
