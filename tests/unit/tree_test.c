/* What the host does with trees from a hostile guest. */
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/unit/unit.h"
#include "vmm/base/fd.h"
#include "vmm/copy/manifest.h"
#include "vmm/protocol/tree_writer.h"

static struct error err;
static struct link guest = {.fd = -1}; /* only its queue is used */
static char sandpit[64];
static int folder = -1;
static char skipped[1024]; /* the paths that the last copy left out, each followed by a space */
static int close_error;    /* if not 0, what closing a file that was open for writing fails with */
static int sync_error;     /* if not 0, what waiting for a file's writes fails with */
static int fsyncs;
static bool run_failed;

/* These take the place of the C library's, since no local file system fails here. */
int sync_file_range(UNUSED int fd, UNUSED off64_t offset, UNUSED off64_t count,
                    UNUSED unsigned flags)
{
    errno = sync_error;
    return sync_error ? -1 : 0;
}

int fsync(int fd)
{
    fsyncs++;
    return sync_file_range(fd, 0, 0, 0);
}

int close(int fd)
{
    const bool fails = close_error && (fcntl(fd, F_GETFL) & O_ACCMODE) == O_WRONLY;
    const int status = (int)syscall(SYS_close, fd);

    if (fails)
        errno = close_error;
    return fails ? -1 : status;
}

static int remove_entry(const char *path, UNUSED const struct stat *info, UNUSED int type,
                        UNUSED struct FTW *copy_path)
{
    return remove(path);
}

static void remove_tree(const char *path)
{
    nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

/* Trees are written to "out", which has "secret" beside it. */
static int set_up(UNUSED void **state)
{
    snprintf(sandpit, sizeof(sandpit), "/tmp/mayfly-tree-XXXXXX");
    if (!mkdtemp(sandpit) || chdir(sandpit) < 0)
        return -1;
    folder = open(".", O_PATH);
    return mknod("secret", S_IFREG | 0600, 0);
}

static int tear_down(UNUSED void **state)
{
    fd_close(&folder);
    link_close(&guest);
    remove_tree(sandpit);
    return chdir("/");
}

static void send_frame(uint32_t type, const void *data, size_t size)
{
    link_put(&guest, type, 0, data, size);
}

static void begin_with(struct entry_header header, const char *name, const char *target)
{
    char payload[3 * PATH_MAX];

    memcpy(payload, &header, sizeof(header));
    char *end = stpcpy(stpcpy(payload + sizeof(header), name) + 1, target) + 1;
    send_frame(FRAME_ENTRY, payload, (size_t)(end - payload));
}

static void begin(uint16_t kind, const char *name, const char *target)
{
    begin_with((struct entry_header){.kind = kind, .mode = 0700}, name, target);
}

static void end(void)
{
    send_frame(FRAME_END, NULL, 0);
}

static void leaf(uint16_t kind, const char *name, const char *target)
{
    begin(kind, name, target);
    if (kind == ENTRY_FILE)
        send_frame(FRAME_DATA, "text", 4);
    end();
}

/* Takes all that was sent, as the host would. Returns the error's code, or "". */
static const char *receive(void)
{
    static const char *const globs[] = {"*.key", NULL};
    SCOPED_LINK struct link link = LINK_OVER(-1, FRAME_DATA_MAX);
    SCOPED_MANIFEST struct manifest manifest = {0};
    struct copy_budget budget = {.limit = 2 * MIB};
    struct tree_writer writer;
    struct manifest_recorder recorder = {
        .manifest = &manifest, .budget = &budget, .next = &writer.sink};
    struct stat secret;

    link.in = guest.out;
    link.fd = open("/dev/null", O_RDONLY); /* reading on finds the connection ended */
    guest.out = (struct fifo){0};
    tree_writer_init(&writer, &(struct tree_destination){.parent = folder,
                                                         .name = "out",
                                                         .guarded = true,
                                                         .skipped = &manifest.skipped,
                                                         .keep_existing = run_failed});
    int status = tree_receive(&link, &(struct tree_filter){.exclude = globs},
                              manifest_sink(&recorder), &err);
    status = tree_writer_finish(&writer, status, &err);
    char *listed = skipped;
    *listed = '\0';
    for (size_t i = 0; i < manifest.skipped.count; i++)
        listed = stpcpy(stpcpy(listed, manifest.skipped.entries[i].path), " ");

    SCOPED(tree_listing_free) struct tree_listing beside = {0};
    assert_int_equal(tree_list(folder, &beside), 0);
    assert_int_equal(beside.count, access("out", F_OK) == 0 ? 2 : 1);
    assert_int_equal(lstat("secret", &secret), 0);
    assert_true(secret.st_size == 0 && secret.st_nlink == 1 && secret.st_mode == (S_IFREG | 0600));
    return status < 0 ? error_code_name(err.code) : "";
}

static void send_sound_tree(void)
{
    const uint64_t hole = 8192;

    begin(ENTRY_FOLDER, "", "");
    begin(ENTRY_FOLDER, "a", "");
    leaf(ENTRY_FILE, "x", "");
    end();
    leaf(ENTRY_SYMLINK, "a.b", "../secret");
    leaf(ENTRY_HARD_LINK, "b", "a/x");
    begin(ENTRY_FILE, "c", "");
    send_frame(FRAME_HOLE, &hole, sizeof(hole));
    end();
    end();
}

static void a_sound_tree_is_written(UNUSED void **state)
{
    struct stat info;

    send_sound_tree();
    assert_string_equal(receive(), "");
    assert_true(stat("out/b", &info) == 0 && info.st_nlink == 2 && info.st_size == 4);
    assert_true(stat("out/c", &info) == 0 && info.st_size == 8192);
}

/* Sends a folder with `links` (names and targets in turn), and then "sub/deep" and "sub/link". */
static void send_links(const char *const *links, const char *inner_target)
{
    begin(ENTRY_FOLDER, "", "");
    for (; *links; links += 2)
        leaf(ENTRY_SYMLINK, links[0], links[1]);
    begin_with((struct entry_header){.kind = ENTRY_FOLDER, .mode = 0500, .mtime_seconds = 9}, "sub",
               "");
    leaf(ENTRY_FOLDER, "deep", "");
    leaf(ENTRY_SYMLINK, "link", inner_target);
    end();
    end();
}

static void links_that_lead_out_are_left_out(UNUSED void **state)
{
    static const struct {
        const char *links[7];
        const char *inner_target;
        const char *host_link, *host_target;
        const char *skipped;
    } cases[] = {
        {{"a", "sub/deep/../link", "b", "./nowhere//x", "c", "c"}, "..", .skipped = ""},
        {{"a", "/etc/passwd", "b", "../secret", "c", "../out/sub"},
         "../..",
         .skipped = "a b c sub/link "},
        {{"a", "b/passwd", "b", "/etc"}, "../a", .skipped = "a b sub/link "},
        {{"a", "sub/link/../secret", "b", "c/..", "c", "."}, "..", .skipped = "a b "},
        {{"a", "nowhere/../x", "b", "b/../../secret"}, "deep/../../..", .skipped = "a b sub/link "},
        /* Through a link that the host has, or in its place. */
        {{"a", "door/secret", "b", "c/door", "c", "."},
         "../door",
         "out/door",
         "..",
         "a b sub/link "},
        {{"a", "door/deep"}, "../door", "out/door", "sub", ""},
        {{"a", "door/deep", "door", "sub"}, ".", "out/door", "..", ""},
        {{"a", "door/x", "door", "/"}, ".", "out/door", "sub", "a door "},
        /* The host's link would lead out through a new one. */
        {{"a", ".", "b", "a/sub", "c", "sub"}, ".", "out/mine", "a/../secret", "a b "},
    };
    struct stat info;

    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        if (cases[i].host_link)
            assert_true(mkdir("out", 0700) == 0 &&
                        symlink(cases[i].host_target, cases[i].host_link) == 0);
        send_links(cases[i].links, cases[i].inner_target);
        assert_string_equal(receive(), "");
        assert_string_equal(skipped, cases[i].skipped);
        assert_int_equal(lstat("out/a", &info) == 0, *skipped != 'a');
        assert_int_equal(lstat("out/sub/link", &info) == 0, !strstr(skipped, "sub/link"));
        assert_true(stat("out/sub", &info) == 0 && info.st_mode == (S_IFDIR | 0500) &&
                    info.st_mtime == 9);
        assert_int_equal(chmod("out/sub", 0700), 0);
        remove_tree("out");
    }
}

static void a_chain_too_long_to_follow_is_left_out(UNUSED void **state)
{
    char name[16];
    char next[8];

    begin(ENTRY_FOLDER, "", "");
    for (int i = 10; i < 99; i++) {
        snprintf(name, sizeof(name), "%d", i);
        snprintf(next, sizeof(next), "%d", i + 1);
        leaf(ENTRY_SYMLINK, name, next);
    }
    leaf(ENTRY_SYMLINK, "99", "..");
    end();
    assert_string_equal(receive(), "");
    assert_int_equal(rmdir("out"), 0);
}

/* A target that stays where it is, and takes `steps` steps to follow. */
static const char *long_target(size_t steps)
{
    static char target[PATH_MAX];

    for (size_t i = 0; i < steps; i++)
        stpcpy(target + 2 * i, "./");
    return target;
}

/* The guest's "door" stays inside. But it is not made, and the host's leads to "secret". */
static void no_link_leads_out_through_one_that_was_not_replaced(UNUSED void **state)
{
    char name[16];
    struct stat info;

    assert_true(mkdir("out", 0700) == 0 && symlink("..", "out/door") == 0);
    for (int round = 0; round < 2; round++) {
        begin(ENTRY_FOLDER, "", "");
        leaf(ENTRY_SYMLINK, "a", "door/secret");
        /* These use up the steps that "door" needs. In the other round, a failed run keeps it. */
        for (int i = 10; round == 0 && i < 90; i++) {
            snprintf(name, sizeof(name), "b%d", i);
            leaf(ENTRY_SYMLINK, name, long_target(1100));
        }
        leaf(ENTRY_SYMLINK, "door", long_target(100));
        end();
        run_failed = round == 1;
        const char *code = receive();
        run_failed = false;
        assert_string_equal(code, "");
        assert_int_equal(lstat("out/a", &info), -1);
        assert_contains(skipped, "door a ");
    }
}

/* An earlier run's guest chose them, so they get no more steps than new ones. */
static void the_folders_own_links_are_not_followed_without_end(UNUSED void **state)
{
    char path[16];

    assert_int_equal(mkdir("out", 0700), 0);
    for (int i = 0; i < 100; i++) {
        snprintf(path, sizeof(path), "out/%d", i);
        assert_int_equal(symlink(long_target(1000), path), 0);
    }
    begin(ENTRY_FOLDER, "", "");
    leaf(ENTRY_SYMLINK, "a", ".");
    end();
    assert_string_equal(receive(), "");
    assert_string_equal(skipped, "a ");
}

static void a_late_write_error_leaves_the_old_file(UNUSED void **state)
{
    struct stat info;

    for (int in_folder = 0; in_folder < 2; in_folder++) {
        const char *path = in_folder ? "out/x" : "out";
        if (in_folder) {
            assert_int_equal(mkdir("out", 0700), 0);
            begin(ENTRY_FOLDER, "", "");
        }
        leaf(ENTRY_FILE, in_folder ? "x" : "", "");
        if (in_folder)
            end();
        assert_int_equal(mknod(path, S_IFREG | 0600, 0), 0);
        fsyncs = 0;
        sync_error = EIO;
        const char *code = receive();
        sync_error = 0;
        assert_string_equal(code, "write_failed");
        assert_true(stat(path, &info) == 0 && info.st_size == 0);
        assert_int_equal(fsyncs, !in_folder);
        remove_tree("out");
    }
}

static void a_failed_close_leaves_the_old_file(UNUSED void **state)
{
    struct stat info;

    assert_int_equal(mknod("out", S_IFREG | 0600, 0), 0);
    leaf(ENTRY_FILE, "", "");
    close_error = EDQUOT;
    const char *code = receive();
    close_error = 0;
    assert_string_equal(code, "disk_full");
    assert_true(stat("out", &info) == 0 && info.st_size == 0);
}

static void illegal_names_are_refused(UNUSED void **state)
{
    char too_long[NAME_MAX + 2] = "";
    const char *const names[] = {"", ".", "..", "../secret", "/x", "a/b", "a.key", too_long};

    memset(too_long, 'n', NAME_MAX + 1);
    for (size_t i = 0; i < ARRAY_LEN(names); i++) {
        begin(ENTRY_FOLDER, "", "");
        leaf(ENTRY_FILE, names[i], "");
        end();
        assert_string_equal(receive(), "guest_protocol");
    }
}

static void a_link_cannot_be_entered_by_repeating_its_name(UNUSED void **state)
{
    begin(ENTRY_FOLDER, "", "");
    leaf(ENTRY_SYMLINK, "door", "..");
    begin(ENTRY_FOLDER, "door", "");
    leaf(ENTRY_FILE, "secret", "");
    end();
    end();
    assert_string_equal(receive(), "guest_protocol");
}

static void a_hard_link_leads_only_to_a_file_of_the_copy(UNUSED void **state)
{
    const char *const targets[] = {"../secret", "door", "door/secret", "old", "z", "/etc/passwd"};

    assert_true(mkdir("out", 0700) == 0 && mknod("out/old", S_IFREG | 0600, 0) == 0);
    for (size_t i = 0; i < ARRAY_LEN(targets); i++) {
        begin(ENTRY_FOLDER, "", "");
        leaf(ENTRY_SYMLINK, "door", "..");
        leaf(ENTRY_HARD_LINK, "z", targets[i]);
        end();
        assert_string_equal(receive(), "guest_protocol");
    }
}

static void a_hard_link_cannot_reach_into_an_existing_git(UNUSED void **state)
{
    assert_true(mkdir("out", 0700) == 0 && mkdir("out/.git", 0700) == 0);
    assert_int_equal(mknod("out/.git/config", S_IFREG | 0600, 0), 0);
    begin(ENTRY_FOLDER, "", "");
    begin(ENTRY_FOLDER, ".git", "");
    leaf(ENTRY_FILE, "config", "");
    end();
    leaf(ENTRY_HARD_LINK, "z", ".git/config");
    end();
    assert_string_equal(receive(), "write_failed");
    assert_int_equal(access("out/z", F_OK), -1);
}

static void illegal_roots_are_refused(UNUSED void **state)
{
    const struct entry_header headers[] = {
        {.kind = ENTRY_FILE, .mode = 04755},
        {.kind = ENTRY_FILE, .mtime_nanoseconds = UTIME_NOW},
        {.kind = ENTRY_SPECIAL},
        {.kind = ENTRY_GIT + 1},
    };

    for (size_t i = 0; i < ARRAY_LEN(headers); i++) {
        begin_with(headers[i], "", "");
        end();
        assert_string_equal(receive(), "guest_protocol");
    }
    leaf(ENTRY_SYMLINK, "", "secret");
    assert_string_equal(receive(), "guest_protocol");
    assert_int_equal(access("out", F_OK), -1);
}

static void growth_is_bounded(UNUSED void **state)
{
    const uint64_t hole = INT64_MAX;

    begin(ENTRY_FILE, "", "");
    send_frame(FRAME_HOLE, &hole, sizeof(hole));
    assert_string_equal(receive(), "too_large");

    begin(ENTRY_FILE, "", "");
    for (int i = 0; i < 600; i++)
        send_frame(FRAME_DATA, "x", 1);
    assert_string_equal(receive(), "too_large");
    assert_int_equal(access("out", F_OK), -1);

    begin(ENTRY_FOLDER, "", "");
    for (int i = 0; i <= TREE_DEPTH_MAX; i++)
        begin(ENTRY_FOLDER, "d", "");
    assert_string_equal(receive(), "too_large");
}

static void progress_does_not_outlast_the_deadline(UNUSED void **state)
{
    SCOPED_LINK struct link link = LINK_OVER(open("/dev/null", O_RDONLY), FRAME_DATA_MAX);
    struct frame frame;

    link.deadline = clock_now();
    assert_int_equal(link_receive(&link, &frame, &err), -1);
    assert_contains(err.message, "too long");
}

/* receive() checks that nothing outside the place has changed. */
static void damaged_trees_stay_inside(UNUSED void **state)
{
    uint64_t seed = 7;
    int refused = 0;

    for (int round = 0; round < 500; round++) {
        send_sound_tree();
        size_t at = next_random(&seed) % fifo_size(&guest.out);
        guest.out.data[at] = "./\1\2\3\4\377"[next_random(&seed) % 8];
        refused += *receive() != '\0';
        chmod("out", 0700);
        chmod("out/a", 0700);
        remove_tree("out");
    }
    assert_in_range(refused, 100, 499);
}

static void globs_match_names_or_paths(UNUSED void **state)
{
    static const struct {
        const char *glob, *path;
        bool is_folder, excluded;
    } cases[] = {
        {"*.o", "a/b.o", false, true},        {"*.o", "a.o/b", false, false},
        {"build/", "a/build", true, true},    {"build/", "a/build", false, false},
        {"/build", "build", true, true},      {"/build", "a/build", true, false},
        {"./a/*.c", "a/b/x.c", false, true},  {"**/tmp/x", "tmp/x", false, true},
        {"**/tmp/x", "a/tmp/x", false, true}, {"*", "", true, false},
    };

    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        const char *const globs[] = {cases[i].glob, NULL};
        struct tree_entry entry = {.kind = cases[i].is_folder ? ENTRY_FOLDER : ENTRY_FILE,
                                   .path = cases[i].path,
                                   .name = basename(cases[i].path)};
        assert_int_equal(tree_excludes(&(struct tree_filter){.exclude = globs}, &entry),
                         cases[i].excluded);
    }
}

#define IN_SANDPIT(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        IN_SANDPIT(a_sound_tree_is_written),
        IN_SANDPIT(links_that_lead_out_are_left_out),
        IN_SANDPIT(a_chain_too_long_to_follow_is_left_out),
        IN_SANDPIT(no_link_leads_out_through_one_that_was_not_replaced),
        IN_SANDPIT(the_folders_own_links_are_not_followed_without_end),
        IN_SANDPIT(a_late_write_error_leaves_the_old_file),
        IN_SANDPIT(a_failed_close_leaves_the_old_file),
        IN_SANDPIT(illegal_names_are_refused),
        IN_SANDPIT(a_link_cannot_be_entered_by_repeating_its_name),
        IN_SANDPIT(a_hard_link_leads_only_to_a_file_of_the_copy),
        IN_SANDPIT(a_hard_link_cannot_reach_into_an_existing_git),
        IN_SANDPIT(illegal_roots_are_refused),
        IN_SANDPIT(growth_is_bounded),
        IN_SANDPIT(damaged_trees_stay_inside),
        cmocka_unit_test(progress_does_not_outlast_the_deadline),
        cmocka_unit_test(globs_match_names_or_paths),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
