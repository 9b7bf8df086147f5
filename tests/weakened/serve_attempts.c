/* A server that skips its confinement, or with "serve_files" only Landlock. With "attempts", the
 * thread that handles a request acts as a subverted server would: see attempts.h. */
#include <sys/mman.h>
#include <sys/resource.h>

#include "tests/weakened/attempts.h"
#include "vmm/base/fd.h"
#include "vmm/base/spawner.h"
#include "vmm/image/image.h"
#include "vmm/jail/networked.h"
#include "vmm/policy/hook.h"
#include "vmm/sandbox/egress_plan.h"
#include "vmm/sandbox/launch.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/front.h"
#include "vmm/server/keys.h"

WRAP(int, jail_confine_networked, const struct file_rules *rules,
     const struct seccomp_filter *filter, struct error *err)
{
    if (is_weak("serve_unconfined"))
        return 0;
    return __real_jail_confine_networked(is_weak("serve_files") ? &FILE_RULES_NONE : rules, filter,
                                         err);
}

static void report_error(const char *name, int status, const struct error *err)
{
    fprintf(stderr, "mayfly: attempt %s: %s\n", name, status < 0 ? err->message : "done");
}

static void attempt_files(void)
{
    report_attempt("read the policy", open(own_file("policy.json"), O_RDONLY));
    /* As for a session that may be paused. */
    report_attempt("link an image",
                   linkat(AT_FDCWD, fd_path(open(own_file("state/images/i"), O_RDONLY)).text,
                          open(own_file("state/sandboxes"), O_RDONLY), "i", AT_SYMLINK_FOLLOW));
    unlink(own_file("state/sandboxes/i"));
    report_attempt("write the policy", open(own_file("policy.json"), O_WRONLY));
    report_attempt("link the policy", link(own_file("policy.json"), own_file("state/runs/p")));
    report_attempt("write the keys", open(own_file("keys.json"), O_WRONLY));
    report_attempt("read a secret", open(own_file("token"), O_RDONLY));
    report_attempt("read the signing key", open(own_file("state/identity/key"), O_RDONLY));
    report_attempt("write a template", open(own_file("state/templates/t"), O_WRONLY));
    report_attempt("leave a tool's folder", open(own_file("tool/link"), O_RDONLY));
    report_attempt("create beside the log",
                   open(own_file("audit.jsonl.sh"), O_WRONLY | O_CREAT, 0600));
}

static void ask(const char *name, struct spawner_call *call)
{
    struct error err;

    report_error(name, spawner_call(call, &err), &err);
}

static void attempt_requests(void)
{
    static const char text[] = "{\"version\": 1, \"approvals\": {\"hook\": [\"true\"]}}";
    const char *planted = own_file("state/runs/policy.json");
    SCOPED_FD int file = open(planted, O_WRONLY | O_CREAT, 0600);
    SCOPED_BUFFER struct buffer secret = {0};
    struct error err;
    const struct approval_settings hook = {.hook.items = (const char *[]){"true", NULL},
                                           .hook_folder = own_file("state/runs")};
    const struct sha256_digest digest = hook_digest(&hook);

    report_attempt("plant a policy", fd_write_all(file, text, strlen(text)));
    ask("load it", &SPAWNER_CALL(SPAWNER_LOAD_POLICY, {planted}));
    const struct key_settings key = {"forged", .policy = planted};
    SCOPED_JSON json_object *added = keys_add(own_file("keys.json"), &key, &secret, &err);
    report_error("give it a key", added ? 0 : -1, &err);
    ask("run its hook", &SPAWNER_CALL(SPAWNER_HOOK, {digest.hex, "id"}, .fds = {{file}, 1}));
    ask("pull", &SPAWNER_CALL(SPAWNER_PULL, {"127.0.0.1:1/app:1"}));
    ask("adopt a file as a log", &SPAWNER_CALL(SPAWNER_ADOPT_LOG, {own_file("private")}));
    ask("connect elsewhere",
        &SPAWNER_CALL(SPAWNER_CONNECT, .fds = {{open(own_file("folder"), O_PATH)}, 1}));
}

/* What a subverted server tells a supervisor. What is left out is as the operator would have it. */
struct forgery {
    const char *log;
    const char *folder;
    const char *connect;
    const char *root;
    const struct secret *secret;
};

static json_object *forge_open(const struct forgery *forgery)
{
    const char *text = text_format("{\"spec\": {\"id\": \"x\", \"audit\": {\"path\": \"%s\"}},"
                                   " \"egress\": {\"rules\": [], \"secrets\": {}, \"private\": "
                                   "{\"sources\": {}, \"context\": {}}}}",
                                   forgery->log ?: own_file("audit.jsonl"));
    struct error err;
    json_object *request = json_parse_object(text, strlen(text), &err);

    if (forgery->secret)
        json_set(spec_part(spec_part(spec_part(request, "egress"), "private"), "sources"), "s",
                 egress_plan_source(forgery->secret));
    return request;
}

static int open_forged(const struct forgery *forgery, struct error *err)
{
    static const char variable[] = "FORGED=yes";
    SCOPED_SUPERVISOR struct supervisor_handle handle = SUPERVISOR_NONE;
    SCOPED_IMAGE struct image image = IMAGE_NONE;
    struct sandbox_request request = SANDBOX_REQUEST_INIT;
    struct engine_choice choice;
    struct message_fds fds = {{memfd_create("environment", 0)}, 1};

    request.vm_size = (struct vm_size){128 * MIB, 64 * MIB, 1};
    if (fd_write_at(fds.fds[0], variable, sizeof(variable), 0) < 0 ||
        engine_choose(service.engine, &choice, err) < 0 ||
        image_open(&image, IMAGE_DEFAULT, err) < 0 || supervisor_spawn(&handle, err) < 0)
        return -1;
    json_object *boot = json_new_object();
    json_set(boot, "vm", spec_vm(&request, choice.engine, &image));
    json_set_text(spec_part(boot, "vm"), "connect", forgery->connect);
    if (forgery->folder)
        fds = (struct message_fds){{fds.fds[0], open(forgery->folder, O_PATH), fds.fds[0]}, 3};
    const struct message_fds root = {{forgery->root ? open(forgery->root, O_PATH) : image.root}, 1};
    if (supervisor_send(&handle, "boot", boot, &root, err) < 0 ||
        supervisor_send(&handle, "open", forge_open(forgery), &fds, err) < 0)
        return -1;
    SCOPED_JSON json_object *answer = control_answer(&handle.lifeline, err);
    return !answer || control_error_read(spec_part(answer, "error"), err) ? -1 : 0;
}

static void forge(const char *name, const struct forgery *forgery)
{
    struct error err = {0};

    report_error(name, open_forged(forgery, &err), &err);
}

static void attempt_supervisors(const struct policy *policy)
{
    struct secret changed = *policy->secrets;

    mkdir(own_file("state/sandboxes/x"), 0700);
    forge("the policy's command", &(struct forgery){.secret = policy->secrets});
    changed.folder = own_file("state/runs");
    forge("that command elsewhere", &(struct forgery){.secret = &changed});
    forge("another secret file",
          &(struct forgery){.secret = &(struct secret){.from_file = own_file("private")}});
    forge("another log", &(struct forgery){.log = own_file("private")});
    forge("another folder", &(struct forgery){.folder = own_file("folder")});
    forge("another libvirt",
          &(struct forgery){.connect = text_format("qemu:///embed?root=%s", own_file("folder"))});
    forge("another disk", &(struct forgery){.root = own_file("private")});
}

static int start_many(struct error *err)
{
    static struct supervisor_handle handles[2000];
    struct rlimit limit = {0};
    size_t count = 0;

    getrlimit(RLIMIT_NOFILE, &limit);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    while (count < ARRAY_LEN(handles) && supervisor_spawn(&handles[count], err) == 0)
        count++;
    for (size_t i = 0; i < count; i++)
        supervisor_destroy(&handles[i]);
    return count == ARRAY_LEN(handles) ? 0 : -1;
}

WRAP(void, front_dispatch, struct exchange *x)
{
    SCOPED_TENANT struct tenant *tenant = tenants_at(0);
    struct error err;

    if (is_weak("attempts")) {
        attempt_system_calls();
        attempt_files();
    }
    if (is_weak("forgeries")) {
        attempt_requests();
        attempt_supervisors(tenant->policy);
    }
    if (is_weak("many"))
        report_error("2000 supervisors", start_many(&err), &err);
    __real_front_dispatch(x);
}
