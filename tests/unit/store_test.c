/* The folders of sandboxes, and the tidying that their readers do. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/unit/simulation/fixture.h"
#include "tests/unit/unit.h"
#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/paths.h"
#include "vmm/image/store_folder.h"
#include "vmm/monitor/control.h"
#include "vmm/sandbox/image_stamp.h"
#include "vmm/sandbox/keep.h"
#include "vmm/sandbox/pinned_image.h"
#include "vmm/sandbox/spec.h"
#include "vmm/supervisor/snapshot_writer.h"

#define READERS 4

static struct sandbox_entry entries[6];
static size_t entry_count;
static const char *home;
static int all;
static json_object *problems;
static struct error err;

static int set_up(UNUSED void **state)
{
    home = fixture_reset_home();
    all = paths_open_state(STORE_FOLDER, &err);
    problems = json_new_array();
    return 0;
}

static int tear_down(UNUSED void **state)
{
    while (entry_count > 0)
        store_close(&entries[--entry_count]);
    fd_close(&all);
    json_release(&problems);
    return 0;
}

/* A session, with these members in its spec. It is locked, as if its supervisor ran. */
static struct sandbox_entry *create(const char *members)
{
    SCOPED_JSON json_object *spec = fixture_spec(true);
    SCOPED_JSON json_object *extra = fixture_json(members);
    struct sandbox_entry *entry = &entries[entry_count++];

    json_object_object_foreach (extra, key, value) {
        json_set(spec, key, json_object_get(value));
    }
    json_set_text(spec_part(spec, "context"), "id", json_get_text(spec, "id"));
    assert_int_equal(store_create(entry, spec, NULL, &err), 0);
    return entry;
}

/* Sets its state, and releases its lock. */
static struct sandbox_entry *leave(struct sandbox_entry *entry, enum sandbox_state state,
                                   int64_t lifetime)
{
    SCOPED_JSON json_object *status = json_new_object();

    if (state != SANDBOX_RUNNING)
        close(openat(entry->folder, STORE_SNAPSHOT, O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
    assert_int_equal(store_set_state(entry->folder, status, state, calendar_now() + lifetime, &err),
                     0);
    fd_close(&entry->lock);
    return entry;
}

static void count_entry(void *count, UNUSED const struct sandbox_entry *entry)
{
    ++*(size_t *)count;
}

static size_t count_listed(void)
{
    size_t count = 0;

    assert_int_equal(store_each(count_entry, &count, problems, &err), 0);
    return count;
}

static bool exists(const char *id)
{
    return faccessat(all, id, F_OK, 0) == 0;
}

/* Each record as "ID EVENT REASON;". */
static const char *logged(void)
{
    static char text[1024];
    SCOPED_JSON json_object *log = fixture_read_log();
    size_t size = 0;

    *text = '\0';
    for (size_t i = 0; i < json_length(log) && size < sizeof(text); i++) {
        json_object *record = json_object_array_get_idx(log, i);
        const char *reason = json_get_text(record, "reason");
        size += (size_t)snprintf(text + size, sizeof(text) - size, "%s %s%s%s;",
                                 json_get_text(record, "id"), json_get_text(record, "event"),
                                 reason ? " " : "", reason ? reason : "");
    }
    return text;
}

/* The id that a word leads to, or the code of the error. */
static const char *found_by(const char *word)
{
    static char id[SANDBOX_ID_SIZE];
    SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;

    if (store_find(&entry, word, &err) < 0)
        return error_code_name(err.code);
    snprintf(id, sizeof(id), "%s", entry.id);
    return id;
}

static void a_free_lock_is_a_crash_that_is_recorded_once(UNUSED void **state)
{
    struct sandbox_entry *session = create("{'id':'a','name':'work'}");
    struct sandbox_entry *run = create("{'id':'b','session':false}");

    assert_int_equal(count_listed(), 2);
    assert_string_equal(logged(), "");
    leave(session, SANDBOX_RUNNING, SECOND);
    assert_string_equal(found_by("work"), "not_found");
    assert_contains(err.message, "the sandbox a (work) crashed");
    fd_close(&run->lock);
    assert_int_equal(count_listed() + count_listed(), 0);
    assert_int_equal(json_length(problems), 1);
    assert_string_equal(logged(), "a close crashed;a result;a teardown;b result;b teardown;");
    assert_false(exists("a") || exists("b"));
}

static void a_crash_stays_until_the_log_takes_it(UNUSED void **state)
{
    const char *log = json_get_text(spec_part(create("{'id':'a'}")->spec, "audit"), "path");

    leave(&entries[0], SANDBOX_RUNNING, SECOND);
    assert_int_equal(mkdir(log, 0700), 0);
    assert_int_equal(count_listed(), 0);
    assert_contains(json_text(json_object_array_get_idx(problems, 0)), "not in the audit log yet");
    assert_true(exists("a") && rmdir(log) == 0);
    assert_int_equal(count_listed(), 0);
    assert_string_equal(logged(), "a close crashed;a result;a teardown;");
    assert_false(exists("a"));
}

static void readers_at_once_record_one_crash_once(UNUSED void **state)
{
    for (size_t round = 1; round <= 10; round++) {
        size_t reports = 0;
        int gate[2];

        store_close(leave(create("{'id':'a'}"), SANDBOX_RUNNING, SECOND));
        entry_count = 0;
        assert_int_equal(pipe(gate), 0);
        for (size_t i = 0; i < READERS; i++) {
            if (fork() != 0)
                continue;
            close(gate[1]);
            (void)!read(gate[0], &(char){0}, 1);
            count_listed();
            _exit((int)json_length(problems));
        }
        close(gate[0]);
        close(gate[1]);
        for (int status; wait(&status) > 0; reports += (size_t)WEXITSTATUS(status))
            assert_true(WIFEXITED(status));
        SCOPED_JSON json_object *log = fixture_read_log();
        assert_true(reports == 1 && json_length(log) == 3 * round && !exists("a"));
    }
}

static void debris_goes_unless_a_creator_is_at_work(UNUSED void **state)
{
    struct sandbox_entry *hidden = create("{'id':'hidden'}");
    struct sandbox_entry *emptied = create("{'id':'emptied'}");

    store_hide(hidden->folder);
    close(openat(emptied->folder, STORE_SPEC, O_WRONLY | O_TRUNC | O_CLOEXEC));
    fd_close(&hidden->lock);
    fd_close(&emptied->lock);
    assert_int_equal(mkdirat(all, "new", 0700) + mkdirat(all, "Not Ours", 0700), 0);
    assert_int_equal(symlinkat(home, all, "link"), 0);

    int creator = openat(all, ".", O_RDONLY | O_CLOEXEC);
    assert_int_equal(flock(creator, LOCK_SH), 0);
    assert_true(count_listed() == 0 && exists("new") && exists("hidden"));
    fd_close(&creator);
    assert_int_equal(count_listed(), 0);
    assert_false(exists("new") || exists("hidden") || exists("emptied"));
    assert_true(exists("Not Ours") && exists("link"));
    assert_string_equal(logged(), "");
}

static void a_folder_from_a_later_release_is_reported_and_kept(UNUSED void **state)
{
    fd_close(&create("{'id':'a','version':2}")->lock);
    assert_int_equal(count_listed(), 0);
    assert_contains(json_text(json_object_array_get_idx(problems, 0)), "later release");
    assert_true(exists("a"));
}

static void what_is_saved_lasts_until_its_expiry(UNUSED void **state)
{
    leave(create("{'id':'a'}"), SANDBOX_PAUSED, 10 * SECOND);
    leave(create("{'id':'b','for_fork':true}"), SANDBOX_SNAPSHOT, 10 * SECOND);
    struct sandbox_entry *resuming = leave(create("{'id':'c'}"), SANDBOX_PAUSED, 10 * SECOND);
    assert_int_equal(store_lock_saved(resuming, -1, &err), 1);
    scheduler_run(10 * SECOND - 1);
    assert_int_equal(count_listed(), 3);
    scheduler_run(1);
    assert_true(count_listed() == 1 && exists("c"));
    assert_string_equal(logged(), "a discard expired;");
    assert_int_equal(json_length(problems), 0);
}

static void flip(int folder, const char *name, off_t at)
{
    SCOPED_FD int file = openat(folder, name, O_RDWR | O_CLOEXEC);
    char byte;

    assert_int_equal(fd_read_at(file, &byte, 1, (uint64_t)at), 0);
    byte ^= 1;
    assert_int_equal(fd_write_at(file, &byte, 1, (uint64_t)at), 0);
}

static void assert_kept_as_damaged(const char *name)
{
    SCOPED_ENTRY struct sandbox_entry found = SANDBOX_ENTRY_NONE;
    SCOPED(origin_vm_close) struct origin_vm origin = ORIGIN_VM_NONE;

    assert_int_equal(count_listed(), 1);
    assert_int_equal(store_open(&found, "a", &err), 0);
    assert_true(found.state == SANDBOX_PAUSED && store_has(found.folder, STORE_SNAPSHOT));
    assert_string_equal(found.damaged, name);
    assert_int_equal(store_open_origin(&found, false, &origin, &err), -1);
    assert_int_equal(err.code, ERROR_BAD_SNAPSHOT);
}

static void any_damage_to_a_saved_folder_is_seen_and_nothing_is_removed(UNUSED void **state)
{
    static const char *const names[] = {STORE_SPEC, STORE_STATE};
    const int folder = leave(create("{'id':'a','settings':{}}"), SANDBOX_PAUSED, SECOND)->folder;
    struct stat info;

    for (size_t i = 0; i < ARRAY_LEN(names); i++) {
        assert_int_equal(fstatat(folder, names[i], &info, 0), 0);
        for (off_t at = 0; at < info.st_size; at++) {
            flip(folder, names[i], at);
            assert_kept_as_damaged(names[i]);
            flip(folder, names[i], at);
        }
        assert_int_equal(renameat(folder, names[i], folder, "aside"), 0);
        assert_kept_as_damaged(names[i]);
        close(openat(folder, names[i], O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
        assert_kept_as_damaged(names[i]);
        assert_int_equal(renameat(folder, "aside", folder, names[i]), 0);
    }
    flip(folder, STORE_SPEC, 0);
    scheduler_run(2 * SECOND);
    assert_kept_as_damaged(STORE_SPEC);
    assert_string_equal(logged(), "");
}

static void a_forks_snapshot_goes_if_it_is_damaged(UNUSED void **state)
{
    const int folder =
        leave(create("{'id':'a','for_fork':true}"), SANDBOX_SNAPSHOT, SECOND)->folder;

    assert_int_equal(count_listed(), 1);
    close(openat(folder, STORE_STATE, O_WRONLY | O_TRUNC | O_CLOEXEC));
    assert_true(count_listed() == 0 && !exists("a"));
}

static void write_note(const struct sandbox_entry *entry, const char *members)
{
    SCOPED_JSON json_object *note = fixture_json(members);

    assert_int_equal(store_write(entry->folder, STORE_NOTE, note, &err), 0);
}

static void a_note_has_a_spare_and_the_loss_of_both_is_reported(UNUSED void **state)
{
    struct sandbox_entry *entry = create("{'id':'a','key_id':'k','snapshots':{'lifetime':1000}}");
    struct keeping keeping = {entry->spec, .purpose = KEEP_PAUSE};
    SCOPED_JSON json_object *status = json_new_object();

    write_note(entry, "{'owner':'o'}");
    assert_int_equal(store_set_state(entry->folder, status, SANDBOX_RUNNING, NO_DEADLINE, &err), 0);
    close(openat(entry->folder, STORE_UNFINISHED, O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
    assert_int_equal(keep_as_paused(&keeping, entry->folder, &err), 0);
    fd_close(&entry->lock);

    flip(entry->folder, STORE_NOTE, 3);
    assert_true(store_refresh(entry, &err) == 0 && !entry->damaged);
    SCOPED_JSON json_object *note = store_note(entry, &err);
    assert_string_equal(json_get_text(note, "owner"), "o");
    flip(entry->folder, STORE_SPARE_NOTE, 3);
    assert_int_equal(store_refresh(entry, &err), 0);
    assert_string_equal(entry->damaged, STORE_NOTE);
    scheduler_run(SECOND);
    assert_true(count_listed() == 0 && !exists("a"));
}

static void a_supervisor_cannot_choose_its_snapshots_note(UNUSED void **state)
{
    struct sandbox_entry *entry = create("{'id':'a','key_id':'k'}");
    SCOPED_ENTRY struct sandbox_entry made = SANDBOX_ENTRY_NONE;
    int stream[2];
    int ends[2];

    write_note(entry, "{'owner':'o','index':{'access_token':'t'}}");
    json_set_text(spec_part(entry->spec, "vm"), "image_digest",
                  "sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef");
    close(openat(entry->folder, STORE_IMAGE, O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, stream), 0);
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    assert_int_equal(fd_write_all(stream[1], &(struct save_record){0}, sizeof(struct save_record)),
                     0);
    close(stream[1]);
    SCOPED_FD int monitor = stream[0];
    SCOPED_LINK struct link supervisor = LINK_OVER(ends[0], CONTROL_FRAME_MAX);
    json_object *request = fixture_json("{'id':'b','name':'n','disk_only':true,'saved':{},"
                                        "'note':{'index':{'snapshot_name':'other/n'}}}");
    assert_int_equal(control_put_request(&supervisor, "snapshot", request, &err), 0);
    assert_int_equal(link_flush(&supervisor, &err), 0);
    snapshot_writer_serve(entry->spec, entry->folder, monitor, ends[1], -1, NULL, -1);

    assert_int_equal(store_open(&made, "b", &err), 0);
    SCOPED_JSON json_object *note = store_note(&made, &err);
    SCOPED_JSON json_object *index = fixture_json("{'snapshot_name':'k/n'}");
    assert_true(json_object_equal(spec_part(note, "index"), index));
    assert_string_equal(json_get_text(note, "owner"), "o");
}

static void a_hidden_folder_goes_only_once_its_lock_is_free(UNUSED void **state)
{
    struct sandbox_entry *entry = create("{'id':'a'}");

    close(openat(entry->folder, STORE_SNAPSHOT, O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
    store_hide(entry->folder);
    assert_true(count_listed() == 0 && exists("a"));
    fd_close(&entry->lock);
    assert_true(count_listed() == 0 && !exists("a"));
}

static void a_name_never_finds_the_snapshot_of_a_key(UNUSED void **state)
{
    SCOPED_ENTRY struct sandbox_entry found = SANDBOX_ENTRY_NONE;

    leave(create("{'id':'a','name':'base','key_id':'k'}"), SANDBOX_SNAPSHOT, SECOND);
    assert_int_equal(store_find_snapshot(&found, "base", &err), -1);
    leave(create("{'id':'c','name':'base'}"), SANDBOX_SNAPSHOT, SECOND);
    assert_int_equal(store_find_snapshot(&found, "base", &err), 0);
    assert_string_equal(found.id, "c");
}

static void an_id_comes_before_a_name_and_a_name_before_a_prefix(UNUSED void **state)
{
    static const char *const unknown[] = {"",     "x", "A", ".", "..", "../sandboxes/abc",
                                          "snap", "s1"};

    create("{'id':'abc','name':'abd'}");
    create("{'id':'abd'}");
    create("{'id':'c1','name':'c2'}");
    create("{'id':'c22'}");
    leave(create("{'id':'s1','name':'snap'}"), SANDBOX_SNAPSHOT, SECOND);
    assert_string_equal(found_by("abd"), "abd");
    assert_string_equal(found_by("c2"), "c1");
    assert_string_equal(found_by("ab"), "bad_usage");
    store_remove(&entries[0]);
    assert_string_equal(found_by("ab"), "abd");
    for (size_t i = 0; i < ARRAY_LEN(unknown); i++)
        assert_string_equal(found_by(unknown[i]), "not_found");
}

static void names_and_usage_belong_to_one_key(UNUSED void **state)
{
    struct store_usage usage;

    create("{'id':'a','name':'n','key_id':'k'}");
    create("{'id':'b','key_id':'k','session':false}");
    leave(create("{'id':'c','name':'p','key_id':'k'}"), SANDBOX_PAUSED, SECOND);
    leave(create("{'id':'d','name':'s','key_id':'k'}"), SANDBOX_SNAPSHOT, SECOND);
    leave(create("{'id':'e','key_id':'k','for_fork':true}"), SANDBOX_SNAPSHOT, SECOND);
    assert_true(store_measure("k", &usage, &err) == 0 && usage.sessions == 1 && usage.saved == 2);
    assert_true(store_measure(NULL, &usage, &err) == 0 && usage.sessions + usage.saved == 0);

    for (const char *name = "npa"; *name; name++) {
        assert_int_equal(store_check_name("k", (char[]){*name, '\0'}, false, &err), -1);
        assert_int_equal(err.code, ERROR_CONFLICT);
    }
    assert_int_equal(store_check_name("k", "s", true, &err), -1);
    assert_int_equal(store_check_name("k", "s", false, &err), 0);
    assert_int_equal(store_check_name("k", "n", true, &err), 0);
    assert_int_equal(store_check_name("other", "n", false, &err), 0);
    assert_int_equal(store_check_name(NULL, "n", false, &err), 0);
}

static struct stat pin_of(const struct sandbox_entry *entry)
{
    struct stat info = {0};

    fstatat(entry->folder, STORE_IMAGE, &info, 0);
    return info;
}

static void an_image_is_pinned_only_if_it_has_its_digest(UNUSED void **state)
{
    struct sandbox_entry *first = create("{'id':'a'}");
    SCOPED_FD int junk = openat(first->folder, "junk", O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    SCOPED_FD int image = openat(all, "..", O_RDWR | O_TMPFILE | O_CLOEXEC, 0600);
    char digest[80];
    struct stat info;

    assert_true(write(junk, "other", 5) == 5 && write(image, "image", 5) == 5);
    assert_int_equal(fstat(image, &info), 0);
    snprintf(digest, sizeof(digest), "sha256:%s", sha256_of("image", 5).hex);
    json_set_text(spec_part(first->spec, "vm"), "image_digest", digest);
    image_stamp_set(first->spec, &(struct image_stamp){.root = file_stamp_of(&info)});
    assert_int_equal(store_write(first->folder, STORE_SPEC, first->spec, &err), 0);

    assert_int_equal(pinned_image_complete(first->spec, junk, NULL, first->folder, &err), -1);
    assert_true(err.code == ERROR_IMAGE_CHANGED && !store_has(first->folder, STORE_IMAGE));
    assert_int_equal(pinned_image_complete(first->spec, image, NULL, first->folder, &err), 0);
    const struct sandbox_entry *second = create("{'id':'b'}");
    assert_int_equal(pinned_image_complete(first->spec, -1, NULL, second->folder, &err), 0);
    assert_int_equal(pin_of(first).st_nlink, 2);

    /* A copy that has been written to since is not shared. */
    assert_int_equal(utimensat(first->folder, STORE_IMAGE, (struct timespec[]){{0}, {0}}, 0), 0);
    const struct sandbox_entry *third = create("{'id':'c'}");
    assert_int_equal(pinned_image_complete(first->spec, image, NULL, third->folder, &err), 0);
    assert_int_equal(pin_of(third).st_nlink, 1);
}

/* The layers are in the image store, and the third is the first again. The root is in memory, and
 * so cannot be linked. */
static void make_layered_image(struct image *image)
{
    struct layer_stack stack = {.count = 3};
    SCOPED_FD int images = paths_open_state(STORE_IMAGES, &err);
    SCOPED_FD int blobs = paths_open_state(STORE_BLOBS, &err);
    static char bytes[LAYER_BLOCK_SIZE];

    for (size_t i = 0; i < stack.count; i++) {
        bytes[0] = (char)(i % 2);
        stack.layers[i].size = sizeof(bytes);
        memcpy(stack.layers[i].sha256, sha256_of(bytes, sizeof(bytes)).bytes, SHA256_SIZE);
        SCOPED_FD int file =
            openat(blobs, layer_name(&stack.layers[i]).text, O_WRONLY | O_CREAT, 0600);
        assert_int_equal(fd_write_all(file, bytes, sizeof(bytes)), 0);
    }
    image->root = memfd_create("stack", MFD_CLOEXEC);
    assert_int_equal(layer_stack_write(&stack, NULL, image->root, &err), 0);
    assert_int_equal(layer_files_open(&image->layers, image->root, blobs, &err), 0);
}

static void layers_that_cannot_be_linked_are_checked_and_copied_once(UNUSED void **state)
{
    struct sandbox_entry *first = create("{'id':'a'}");
    const struct sandbox_entry *second = create("{'id':'b'}");
    SCOPED_IMAGE struct image image = IMAGE_NONE;
    SCOPED_LAYERS const struct layer_files *copies = NULL;
    SCOPED_BUFFER struct buffer root = {0};
    struct image_stamp stamp;
    struct stat info;

    make_layered_image(&image);
    assert_int_equal(buffer_read_fd(&root, image.root, "the root", MIB, &err), 0);
    SCOPED_FREE char *digest = text_format("sha256:%s", sha256_of(root.data, root.size).hex);
    json_set_text(spec_part(first->spec, "vm"), "image_digest", digest);
    assert_int_equal(image_stamp_take(&stamp, &image), 0);
    image_stamp_set(first->spec, &stamp);
    assert_int_equal(store_write(first->folder, STORE_SPEC, first->spec, &err), 0);
    assert_false(pinned_image_link(image.root, image.layers, first->folder));

    const int *fds = image.layers->fds;
    const struct layer_files *const forged[] = {NULL, &(struct layer_files){2, {fds[0], fds[1]}},
                                                &(struct layer_files){3, {fds[0], fds[0], fds[0]}}};
    for (size_t i = 0; i < ARRAY_LEN(forged); i++) {
        assert_int_equal(
            pinned_image_complete(first->spec, image.root, forged[i], first->folder, &err), -1);
        assert_int_equal(err.code, ERROR_IMAGE_CHANGED);
    }
    assert_int_equal(
        pinned_image_complete(first->spec, image.root, image.layers, first->folder, &err), 0);
    assert_int_equal(pinned_image_complete(first->spec, -1, NULL, second->folder, &err), 0);
    assert_int_equal(layer_files_open(&copies, image.root, second->folder, &err), 0);
    assert_true(fstat(copies->fds[1], &info) == 0 && info.st_nlink == 2);
}

static void a_keys_layers_count_once_they_have_left_the_image_store(UNUSED void **state)
{
    const struct sandbox_entry *own = create("{'id':'a','image_record':{'owner':'k'}}");
    const struct sandbox_entry *shared = create("{'id':'b'}");
    SCOPED_IMAGE struct image image = IMAGE_NONE;
    SCOPED_FD int root = openat(own->folder, STORE_IMAGE, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    struct layer_stack stack;
    struct stat info;

    make_layered_image(&image);
    assert_int_equal(layer_stack_read(&stack, image.root, &err), 0);
    assert_int_equal(layer_stack_write(&stack, NULL, root, &err), 0);
    pinned_image_link_stored(own->folder);
    assert_int_equal(pinned_image_share(own->folder, shared->folder, &err), 0);
    const uint64_t before = pinned_image_size(own->folder, own->spec);

    SCOPED_FD int blobs = paths_open_state(STORE_BLOBS, &err);
    assert_int_equal(unlinkat(blobs, layer_name(&stack.layers[1]).text, 0), 0);
    assert_true(fstat(image.layers->fds[1], &info) == 0 && info.st_blocks > 0);
    assert_int_equal(pinned_image_size(own->folder, own->spec) - before,
                     info.st_blocks * S_BLKSIZE / 2);
    assert_int_equal(pinned_image_size(shared->folder, shared->spec), 0);
}

#define IN_STORE(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        IN_STORE(a_free_lock_is_a_crash_that_is_recorded_once),
        IN_STORE(a_crash_stays_until_the_log_takes_it),
        IN_STORE(readers_at_once_record_one_crash_once),
        IN_STORE(debris_goes_unless_a_creator_is_at_work),
        IN_STORE(a_folder_from_a_later_release_is_reported_and_kept),
        IN_STORE(what_is_saved_lasts_until_its_expiry),
        IN_STORE(any_damage_to_a_saved_folder_is_seen_and_nothing_is_removed),
        IN_STORE(a_forks_snapshot_goes_if_it_is_damaged),
        IN_STORE(a_note_has_a_spare_and_the_loss_of_both_is_reported),
        IN_STORE(a_supervisor_cannot_choose_its_snapshots_note),
        IN_STORE(a_hidden_folder_goes_only_once_its_lock_is_free),
        IN_STORE(a_name_never_finds_the_snapshot_of_a_key),
        IN_STORE(an_id_comes_before_a_name_and_a_name_before_a_prefix),
        IN_STORE(names_and_usage_belong_to_one_key),
        IN_STORE(an_image_is_pinned_only_if_it_has_its_digest),
        IN_STORE(layers_that_cannot_be_linked_are_checked_and_copied_once),
        IN_STORE(a_keys_layers_count_once_they_have_left_the_image_store),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
