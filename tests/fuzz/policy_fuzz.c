/*
 * A policy, a NUL, and its base. A policy loads or has a fault, and one that loads allows only
 * what it lists. buffer_read_file() is replaced, so that no input has a file of the host opened.
 */
#include "tests/fuzz/fuzz.h"
#include "vmm/base/pathname.h"
#include "vmm/policy/decide.h"

#define REQUEST(name, ...) (&(struct policy_request){.engine = name, __VA_ARGS__})

static struct input own;
static struct input base;

int __wrap_buffer_read_file(struct buffer *buffer, const char *path, size_t limit,
                            struct error *err);
int __wrap_buffer_read_file(struct buffer *buffer, const char *path, size_t limit,
                            struct error *err)
{
    const struct input *file = strcmp(pathname_last(path), "own") == 0 ? &own : &base;

    (void)err;
    require(file->size <= limit);
    buffer_append(buffer, file->data, file->size);
    return 0;
}

static bool lists(const struct names *names, const char *name)
{
    for (size_t i = 0; i < names->count; i++) {
        if (strcmp(names->items[i], name) == 0 || strcmp(names->items[i], "*") == 0)
            return true;
    }
    return false;
}

static bool covers(const struct names *folders, const char *path)
{
    for (size_t i = 0; i < folders->count; i++) {
        if (strncmp(folders->items[i], path, strlen(folders->items[i])) == 0)
            return true;
    }
    return false;
}

static bool allows(const struct policy *policy, const struct policy_request *request)
{
    SCOPED_DECISION struct decision decision = {0};
    const struct tool *tool = request->tool ? policy_tool(policy, request->tool) : NULL;
    struct policy_request in_task = *request;

    in_task.history = &(struct history){0};
    policy_decide(policy, &in_task, &decision);
    if (decision.verdict == VERDICT_DENY) {
        require(decision.denial && *decision.rule);
        return false;
    }
    require(request->tool ? tool != NULL : lists(&policy->commands, request->program));
    require(lists(&policy->engines, request->engine));
    require(!tool || !tool->approval || decision.verdict == VERDICT_APPROVE);
    require(!request->weak_jail || policy->weak_jail);
    require(!request->input_count || covers(&policy->inputs, request->inputs->host));
    require(!request->output_count || covers(&policy->outputs, request->outputs->host));
    for (enum limit limit = 0; limit < LIMIT_COUNT; limit++)
        require(decision.limits.of[limit] <= policy_ceiling(policy, NULL, limit));
    return true;
}

bool fuzz_one(struct input *input)
{
    const struct policy_copy in = {"/usr/a.pdf", TOOL_INBOX "/a.pdf", false};
    const struct policy_copy out = {"/tmp/out", TOOL_WORKDIR "/out", false};
    const struct policy_request *const requests[] = {
        REQUEST("kvm", .program = "sh", .image = "default"),
        REQUEST("qemu", .program = "sh", .image = "python:3", .weak_jail = true),
        REQUEST("kvm", .program = "sh", .image = "default", .limits.of[LIMIT_OF_MEMORY] = GIB),
        REQUEST("kvm", .tool = "t", .inputs = &in, .input_count = 1),
        REQUEST("kvm", .tool = "t", .outputs = &out, .output_count = 1),
    };
    SCOPED_FAULTS struct faults faults = {0};
    bool any = false;

    own = take_text(input);
    base = *input;
    SCOPED_POLICY struct policy *policy = policy_check("/usr/own", &faults);
    require(!policy == (faults.errors > 0));
    for (size_t i = 0; i < faults.count; i++) {
        struct error err = {0};

        fault_describe(&faults.items[i], ERROR_BAD_POLICY, &err);
        refused(&err, ERROR_BAD_POLICY);
    }
    for (size_t i = 0; policy && i < ARRAY_LEN(requests); i++)
        any |= allows(policy, requests[i]);
    return any;
}

void fuzz_seed(void)
{
    static const char *const policies[] = {
        "'commands':['sh'],'pull':true,'build':false,'allow_weak_jail':true,'limits':{'timeout':"
        "'2m','cpu_time':5,'memory':'1G','disk':'2GiB','cpus':2,'max_output':'1k'}}",
        "'inputs':['.'],'outputs':['/tmp'],'tools':{'t':{'description':'d','command':['sh'],"
        "'files':['bin/env'],'accepts':['*.pdf'],'returns':['out','d/'],'env':{'A':'b'},'user':"
        "'user','image':'default','limits':{'timeout':1},'input_schema':{'type':'object'},"
        "'output_schema':true,'approval':true,'stderr':false,'max_calls':2}},"
        "'sequences':[{'after':['t'],'deny':['@run']}],'tasks':{'max_calls':9}}",
        "'commands':['*'],'approvals':{'timeout':'1m','hook':['/bin/true']},'audit':{'file':"
        "'/tmp/a','input':'full','output':'hash','rotate_size':'1M','retention':'30d'}}",
        "'commands':['sh'],'sessions':{'max':2,'lifetime':'1h'},'egress':[{'host':'*.example.org'},"
        "{'host':'a.example','port':443,'methods':['GET'],'paths':['/v1/*'],'secret':'s','address':"
        "'10.0.0.7'}],'secrets':{'s':{'from_env':'T','header':'Authorization','format':'Bearer {}',"
        "'guest_env':'T'}}}",
    };

    for (size_t i = 0; i < ARRAY_LEN(policies); i++) {
        seed_json("{'version':1,'extends':'base',");
        seed_json(policies[i]);
        seed_number(0, 1);
        seed_json("{'version':1,'engines':['kvm','qemu'],'images':['default','python:*']}");
        seed_end();
    }
}
