/* The decision function. Policies here are written with ' for ". */
#include <stdio.h>
#include <sys/mman.h>

#include "tests/unit/unit.h"
#include "vmm/base/buffer.h"
#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/pathname.h"
#include "vmm/policy/decide.h"

#define BASICS "'version':1,'engines':['kvm'],'images':['default'],"
#define NOW (1800000000 * SECOND)

static struct policy *load(const char *text)
{
    SCOPED_FD int fd = memfd_create("policy", MFD_CLOEXEC);
    SCOPED_FREE char *quoted = strdup(text);
    struct error err;

    for (char *at = quoted; (at = strchr(at, '\''));)
        *at = '"';
    assert_int_equal(fd_write_all(fd, quoted, strlen(quoted)), 0);
    struct policy *policy = policy_load(fd_path(fd).text, &err);
    if (!policy)
        assert_string_equal(err.message, text);
    return policy;
}

static void assert_decides(const struct policy *policy, struct policy_request request,
                           enum verdict verdict, const char *rule)
{
    SCOPED_DECISION struct decision decision = {0};

    if (!request.engine)
        request.engine = "kvm";
    policy_decide(policy, &request, &decision);
    assert_string_equal(decision.rule, rule);
    assert_int_equal(decision.verdict, verdict);
    if (verdict == VERDICT_DENY)
        assert_contains(decision.reason.message, rule);
}

#define ALLOWS(rule, ...)                                                                          \
    assert_decides(policy, (struct policy_request){__VA_ARGS__}, VERDICT_ALLOW, rule)
#define ASKS(rule, ...)                                                                            \
    assert_decides(policy, (struct policy_request){__VA_ARGS__}, VERDICT_APPROVE, rule)
#define DENIES(rule, ...)                                                                          \
    assert_decides(policy, (struct policy_request){__VA_ARGS__}, VERDICT_DENY, rule)
#define IN(...) .inputs = &(struct policy_copy){__VA_ARGS__}, .input_count = 1
#define OUT(...) .outputs = &(struct policy_copy){__VA_ARGS__}, .output_count = 1

static void what_is_not_granted_is_denied(void **state UNUSED)
{
    SCOPED_POLICY struct policy *policy = load("{" BASICS "'commands':['python3','sh']}");

    ALLOWS("commands[1]", .program = "sh");
    DENIES("commands", .program = "/task/sh");
    DENIES("commands", .program = "*");
    DENIES("tools", .tool = "sh");
    DENIES("tools", .tool = POLICY_RUN);
    DENIES("engines", .program = "sh", .engine = "qemu");
    DENIES("images", .program = "sh", .image = "other");
    DENIES("pull", .program = "sh", .needs_pull = true);
    DENIES("build", .program = "sh", .builds = true);
    DENIES("allow_weak_jail", .program = "sh", .weak_jail = true);
    DENIES("inputs", .program = "sh", IN(.host = "/none/a"));
    DENIES("outputs", .program = "sh", OUT(.host = "/none/a"));
    ALLOWS("commands[1]", .program = "sh", .limits.of[LIMIT_OF_MEMORY] = 512 * MIB);
    DENIES("limits.memory", .program = "sh", .limits.of[LIMIT_OF_MEMORY] = 512 * MIB + 1);
    DENIES("limits.timeout", .program = "sh", .limits.of[LIMIT_OF_TIMEOUT] = UNLIMITED);
}

static size_t count_grants(const struct policy *policy, const char *tool, const char *kind)
{
    SCOPED_DECISION struct decision decision = {0};
    size_t count = 0;

    policy_decide(policy, &(struct policy_request){tool, "sh", .engine = "kvm"}, &decision);
    assert_int_equal(decision.verdict, VERDICT_ALLOW);
    for (size_t i = 0; i < json_length(decision.grants); i++)
        count +=
            !strcmp(json_get_text(json_object_array_get_idx(decision.grants, i), "kind"), kind);
    return count;
}

static void a_tool_gets_only_the_egress_that_it_asks_for(void **state UNUSED)
{
    SCOPED_POLICY struct policy *policy =
        load("{" BASICS "'commands':['sh'],'secrets':{'s':{'from_env':'S'}},"
             "'egress':[{'host':'a.test','secret':'s'},{'host':'b.test'}],'tools':{"
             "'silent':{'command':['x']},'all':{'command':['x'],'egress':'policy'},"
             "'own':{'command':['x'],'egress':[{'host':'b.test'}]}}}");

    assert_int_equal(count_grants(policy, "silent", "egress"), 0);
    assert_int_equal(count_grants(policy, "silent", "secret"), 0);
    assert_int_equal(count_grants(policy, "own", "egress"), 1);
    assert_int_equal(count_grants(policy, "own", "secret"), 0);
    assert_int_equal(count_grants(policy, "all", "egress"), 2);
    assert_int_equal(count_grants(policy, "all", "secret"), 1);
    assert_int_equal(count_grants(policy, NULL, "egress"), 2);
    DENIES("tools.silent.egress", .tool = "silent",
           .requested_egress.allow = (const char *[]){"b.test", NULL});
    DENIES("tools.silent.egress", .tool = "silent",
           .requested_egress.secrets = (const char *[]){"s@a.test", NULL});
    ALLOWS("tools.all", .tool = "all", .requested_egress.allow = (const char *[]){"b.test", NULL});
}

/* A list of one path, which lasts until the next call. */
static json_object *only(const char *path)
{
    static json_object *list;

    json_release(&list);
    list = json_new_array();
    json_append_text(list, path);
    return list;
}

static void an_input_file_needs_a_grant_as_a_copy_does(void **state UNUSED)
{
    SCOPED_POLICY struct policy *policy =
        load("{" BASICS "'inputs':['/none/in'],'tools':{'t':{'command':['x']}},"
             "'audit':{'file':'/none/in/log','key_file':'/none/in/key'}}");

    ALLOWS("tools.t", .tool = "t", .read_files = only("/none/in/a.json"));
    DENIES("inputs", .tool = "t", .read_files = only("/none/a.json"));
    DENIES("inputs", .tool = "t", .read_files = only("/none/in/key"), .audit_key = "/none/other");
    DENIES("inputs", .tool = "t", .read_files = only("/none/in/log.1"), .audit_log = "/none/other");
}

static void images_match_under_any_spelling(void **state UNUSED)
{
    SCOPED_POLICY struct policy *policy =
        load("{'version':1,'images':['docker.io/library/node:22','python:*','r.example/team/*']}");

    assert_int_equal(policy_find_image(policy, "node:22"), 0);
    assert_int_equal(policy_find_image(policy, "docker.io/library/python:3"), 1);
    assert_int_equal(policy_find_image(policy, "python"), 1);
    assert_int_equal(policy_find_image(policy, "r.example/team/app:1"), 2);
    assert_int_equal(policy_find_image(policy, "node"), -1);
    assert_int_equal(policy_find_image(policy, "python:5000/other"), -1);
    assert_int_equal(policy_find_image(policy, "r.example/team/../other"), -1);
}

static void a_task_gets_the_least_of_default_and_ceiling(void **state UNUSED)
{
    SCOPED_POLICY struct policy *policy =
        load("{" BASICS "'limits':{'timeout':'10s','memory':'2G','disk':'4G','cpu_time':5},"
             "'tools':{'t':{'command':['t'],'limits':{'memory':'1G'}}}}");
    SCOPED_DECISION struct decision decision = {0};

    policy_decide(policy, &(struct policy_request){.tool = "t", .engine = "kvm"}, &decision);
    assert_int_equal(decision.limits.of[LIMIT_OF_TIMEOUT], 10 * SECOND);
    assert_int_equal(decision.limits.of[LIMIT_OF_CPU_TIME], 5 * SECOND);
    assert_int_equal(decision.limits.of[LIMIT_OF_MEMORY], GIB);
    assert_int_equal(decision.limits.of[LIMIT_OF_DISK], GIB);
    DENIES("tools.t.limits.memory", .tool = "t", .limits.of[LIMIT_OF_MEMORY] = 2 * GIB);
}

static void copies_keep_to_their_folders_and_patterns(void **state UNUSED)
{
    SCOPED_POLICY struct policy *policy =
        load("{" BASICS "'inputs':['/none/in/'],'outputs':['/none/x/../out'],'tools':{'t':{"
             "'command':['t'],'accepts':['*.pdf','src/'],'returns':['out','*.csv']}}}");

    ALLOWS("tools.t", .tool = "t", IN("/none/in/A.PDF", "/task/in/A.PDF", false));
    ALLOWS("tools.t", .tool = "t", IN("/none/in/src", "/task/in/src", true));
    DENIES("inputs", .tool = "t", IN("/none/inbox/a.pdf", "/task/in/a.pdf", false));
    DENIES("tools.t.accepts", .tool = "t", IN("/none/in/key", "/task/in/a.pdf", false));
    DENIES("tools.t.accepts", .tool = "t", IN("/none/in/a.pdf", "/task/in/a.py", false));
    DENIES("tools.t.accepts", .tool = "t", IN("/none/in/a.pdf", "/task/in/a.pdf", true));
    DENIES("tools.t.accepts", .tool = "t", IN("/none/in/a.pdf", "/opt/tool/a.pdf", false));
    ALLOWS("tools.t", .tool = "t", OUT("/none/out/a", "/task/out/deep/a", false));
    ALLOWS("tools.t", .tool = "t", OUT("/none/out", "/task/a.csv", false));
    DENIES("tools.t.returns", .tool = "t", OUT("/none/out/a", "/task/in/a.csv", false));
    DENIES("tools.t.returns", .tool = "t", OUT("/none/out/a", "/task", false));
    DENIES("outputs", .tool = "t", OUT("/none/in/a", "/task/out", false));
}

static void no_folder_grants_what_enforces_the_policy(void **state UNUSED)
{
    SCOPED_POLICY struct policy *policy =
        load("{" BASICS "'commands':['*'],'inputs':['/'],'outputs':['/'],"
             "'tools':{'t':{'command':['t'],'files':['/none/tools/t.py']}}}");

    ALLOWS("commands[0]", .program = "a", IN(.host = "/none/tools"));
    ALLOWS("commands[0]", .program = "a", OUT(.host = "/none/tools/report"));
    DENIES("outputs", .program = "a", OUT(.host = "/none/tools"));
    DENIES("outputs", .program = "a", OUT(.host = policy->path));
    DENIES("outputs", .program = "a", OUT(.host = "/s/tasks/x"), .state_folder = "/s");
    DENIES("outputs", .program = "a", OUT(.host = "/l/a.000000000009"), .audit_log = "/l/a");
    DENIES("inputs", .program = "a", IN(.host = "/k"), .audit_key = "/k/key");
}

static void no_build_replaces_a_tools_image(void **state UNUSED)
{
    SCOPED_POLICY struct policy *policy =
        load("{'version':1,'engines':['kvm'],'images':['*'],'commands':['*'],'build':true,"
             "'tools':{'t':{'command':['t'],'image':'app'},'u':{'command':['u']}}}");

    ALLOWS("commands[0]", .program = "a", .builds = true, .built_name = "app:2");
    DENIES("tools.t.image", .program = "a", .builds = true, .built_name = "library/app:latest");
    DENIES("tools.u.image", .program = "a", .builds = true, .built_name = "default");
}

static void history_denies_asks_and_caps(void **state UNUSED)
{
    SCOPED_POLICY struct policy *policy = load(
        "{" BASICS "'commands':['sh'],'tasks':{'max_calls':4,'max_calls_per_minute':3},"
        "'tools':{'read':{'command':['r'],'max_calls':2},'send':{'command':['s']}},"
        "'sequences':[{'after':'read','approve':['send','@run']},{'after':'@run','deny':'send'}]}");
    SCOPED_HISTORY struct history history = HISTORY_NONE;

    history.now = NOW;
    DENIES("sequences", .tool = "read");
    ALLOWS("tools.send", .tool = "send", .history = &history);
    history_add(&history, "read");
    ASKS("sequences[0]", .tool = "send", .history = &history);
    ASKS("sequences[0]", .program = "sh", .history = &history);
    history_add(&history, POLICY_RUN);
    DENIES("sequences[1]", .tool = "send", .history = &history);
    history_add(&history, "read");
    history.now += 59 * SECOND;
    DENIES("tasks.max_calls_per_minute", .program = "sh", .history = &history);
    history.now += SECOND;
    ASKS("sequences[0]", .program = "sh", .history = &history);
    DENIES("tools.read.max_calls", .tool = "read", .history = &history);
    history_add(&history, POLICY_RUN);
    DENIES("tasks.max_calls", .program = "sh", .history = &history);
}

/* Each bit of a policy's number widens it in one way. */
struct draft {
    struct buffer text;
    uint64_t bits;
};

static void choose(struct draft *draft, const char *wide, const char *narrow)
{
    buffer_printf(&draft->text, "%s", draft->bits & 1 ? wide : narrow);
    draft->bits >>= 1;
}

static struct policy *generate(uint64_t bits)
{
    static const char *const parts[][2] = {
        {"{'version':1,'engines':['kvm','qemu'],", "{'version':1,'engines':['kvm'],"},
        {"'images':['*'],", "'images':['default'],"},
        {"'pull':true,", ""},
        {"'allow_weak_jail':true,", ""},
        {"'commands':['*',", "'commands':["},
        {"'sh'],", "],"},
        {"'inputs':['/n',", "'inputs':["},
        {"'/n/a'],", "'/n/a/b'],"},
        {"'outputs':['/n'],", ""},
        {"'limits':{'memory':'2G',", "'limits':{"},
        {"", "'cpu_time':'5s',"},
        {"},", "'timeout':'5s'},"},
        {"'tools':{'a':{'command':['a'],", "'tools':{'a':{'command':['a'],'approval':true,"},
        {"'accepts':['*'],", "'accepts':['*.pdf'],"},
        {"'returns':['out'],", ""},
        {"", "'limits':{'memory':'128M'},"},
        {"},", "'max_calls':2},"},
        {"'b':{'command':['b']},'c':{'command':['c']}},", "'b':{'command':['b']}},"},
        {"'sequences':[", "'sequences':[{'after':'a','approve':'*'},"},
        {"", "{'after':['b','@run'],'deny':['a']},"},
        {"],", "{'after':'*','approve':'b'}],"},
        {"'tasks':{", "'tasks':{'max_calls':3,"},
        {"}}", "'max_calls_per_minute':2}}"},
    };
    struct draft draft = {.bits = bits};

    for (size_t i = 0; i < ARRAY_LEN(parts); i++)
        choose(&draft, parts[i][0], parts[i][1]);
    struct policy *policy = load(draft.text.data);
    buffer_free(&draft.text);
    return policy;
}

#define PICK(seed, type, ...)                                                                      \
    ((type[]){__VA_ARGS__})[next_random(seed) % ARRAY_LEN(((type[]){__VA_ARGS__}))]

static struct policy_request random_request(uint64_t *seed, struct history *history)
{
    static const struct policy_copy copies[] = {{"/n/a/b/x.pdf", "/task/in/x.pdf", false},
                                                {"/n/a/y", "/task/in/y", false},
                                                {"/n/z", "/task/out", false},
                                                {"/m", "/task/in/m", true}};
    struct policy_request request = {0};

    request.tool = PICK(seed, const char *, NULL, NULL, "a", "a", "b", "c");
    request.program = PICK(seed, const char *, "sh", "cc");
    request.image = PICK(seed, const char *, NULL, NULL, "other");
    request.engine = PICK(seed, const char *, "kvm", "kvm", "qemu");
    request.needs_pull = next_random(seed) % 8 == 0;
    request.weak_jail = next_random(seed) % 8 == 0;
    request.limits.of[LIMIT_OF_MEMORY] = PICK(seed, uint64_t, 0, 0, 0, 256 * MIB, GIB);
    request.limits.of[LIMIT_OF_TIMEOUT] = PICK(seed, uint64_t, 0, 0, SECOND, 9 * SECOND);
    request.inputs = &copies[next_random(seed) % ARRAY_LEN(copies)];
    request.input_count = next_random(seed) % 2;
    request.outputs = &copies[next_random(seed) % ARRAY_LEN(copies)];
    request.output_count = next_random(seed) % 4 == 0;
    history->now = NOW;
    for (uint64_t calls = next_random(seed) % 4; calls > 0; calls--) {
        history_add(history, PICK(seed, const char *, "a", "b", POLICY_RUN));
        history->now += (int64_t)(next_random(seed) % 50) * SECOND;
    }
    request.history = next_random(seed) % 8 ? history : NULL;
    return request;
}

static void narrowing_a_policy_or_adding_history_never_allows_more(void **state UNUSED)
{
    unsigned seen[3][3] = {0};
    uint64_t seed = 2026;

    for (int round = 0; round < 300; round++) {
        uint64_t bits = next_random(&seed);
        bits |= next_random(&seed);
        uint64_t kept = next_random(&seed);
        kept |= next_random(&seed);
        SCOPED_POLICY struct policy *wide = generate(bits);
        SCOPED_POLICY struct policy *narrow = generate(bits & kept);

        for (int i = 0; i < 100; i++) {
            SCOPED_HISTORY struct history history = HISTORY_NONE;
            SCOPED_DECISION struct decision before = {0};
            SCOPED_DECISION struct decision after = {0};
            struct policy_request request = random_request(&seed, &history);

            policy_decide(wide, &request, &before);
            policy_decide(narrow, &request, &after);
            assert_true(after.verdict >= before.verdict);
            seen[before.verdict][after.verdict]++;
            for (enum limit limit = 0; after.verdict != VERDICT_DENY && limit < LIMIT_COUNT;
                 limit++)
                assert_in_range(after.limits.of[limit], 1, before.limits.of[limit]);
            history_add(&history, PICK(&seed, const char *, "a", "b", POLICY_RUN));
            policy_decide(wide, &request, &after);
            assert_true(after.verdict >= before.verdict);
        }
    }
    /* Every way in which a verdict may move, or stay, was really tried. */
    for (int before = 0; before < 3; before++) {
        for (int after = before; after < 3; after++)
            assert_true(seen[before][after] > 100);
    }
}

static void paths_fold_as_text(void **state UNUSED)
{
    char path[PATH_MAX];

    assert_true(pathname_fold("/task", "in//./a/../../../../etc/", path));
    assert_string_equal(path, "/etc");
    assert_true(pathname_fold("/task", "..", path));
    assert_string_equal(path, "/");
    assert_true(pathname_resolve("/proc/self/root/none/a", path));
    assert_string_equal(path, "/none/a");
}

static void times_read_back(void **state UNUSED)
{
    int64_t time;

    assert_true(calendar_parse("2024-03-01 01:30:00.25+02:00", &time));
    assert_int_equal(time, 1709249400 * SECOND + 250 * MILLISECOND);
    assert_string_equal(calendar_format(time).text, "2024-02-29T23:30:00.250Z");
    assert_false(calendar_parse("2023-02-29", &time));
    assert_false(calendar_parse("2024-02-29T10", &time));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(what_is_not_granted_is_denied),
        cmocka_unit_test(a_tool_gets_only_the_egress_that_it_asks_for),
        cmocka_unit_test(an_input_file_needs_a_grant_as_a_copy_does),
        cmocka_unit_test(images_match_under_any_spelling),
        cmocka_unit_test(a_task_gets_the_least_of_default_and_ceiling),
        cmocka_unit_test(copies_keep_to_their_folders_and_patterns),
        cmocka_unit_test(no_folder_grants_what_enforces_the_policy),
        cmocka_unit_test(no_build_replaces_a_tools_image),
        cmocka_unit_test(history_denies_asks_and_caps),
        cmocka_unit_test(narrowing_a_policy_or_adding_history_never_allows_more),
        cmocka_unit_test(paths_fold_as_text),
        cmocka_unit_test(times_read_back),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
