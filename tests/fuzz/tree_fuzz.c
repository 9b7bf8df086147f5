/*
 * Files coming out of a guest, through the stages that `--out` uses, into a real folder. It holds
 * a link to its neighbour, and a Git folder. Neither of those may change.
 */
#include <errno.h>
#include <fcntl.h>
#include <linux/openat2.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/fuzz/frames.h"
#include "vmm/base/fd.h"
#include "vmm/copy/manifest.h"
#include "vmm/protocol/tree_writer.h"

#define BUDGET (256 * KIB)

static char top_path[PATH_MAX];
static int top;
static struct tree_writer writer;

/* Checks each entry on the way, and then removes it. */
static void remove_entry(int folder, const char *name, unsigned depth)
{
    SCOPED(tree_listing_free) struct tree_listing listing = {0};
    struct stat info;

    require(fstatat(folder, name, &info, AT_SYMLINK_NOFOLLOW) == 0 && depth <= TREE_DEPTH_MAX);
    require(S_ISLNK(info.st_mode) || !(info.st_mode & (S_ISUID | S_ISGID | S_IWOTH)));
    if (S_ISDIR(info.st_mode)) {
        require(fchmodat(folder, name, S_IRWXU, 0) == 0);
        SCOPED_FD int inner = openat(folder, name, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);
        require(tree_list(inner, &listing) == 0);
        for (int i = 0; i < listing.count; i++)
            remove_entry(inner, listing.entries[i]->d_name, depth + 1);
    } else {
        require((S_ISREG(info.st_mode) || S_ISLNK(info.st_mode)) && info.st_size <= (off_t)BUDGET);
    }
    require(unlinkat(folder, name, S_ISDIR(info.st_mode) ? AT_REMOVEDIR : 0) == 0);
}

/* The kernel resolves each new link, and fails with EXDEV where it would leave "out". */
static void require_links_inside(int root, struct tree_path *path)
{
    SCOPED(tree_listing_free) struct tree_listing listing = {0};
    const struct open_how beneath = {.flags = O_PATH | O_CLOEXEC, .resolve = RESOLVE_BENEATH};
    const char *name = path->depth ? path->text : ".";
    SCOPED_FD int folder = openat(root, name, O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    struct error err;

    if (folder < 0 && strcmp(name, "e") != 0) {
        SCOPED_FD int found = (int)syscall(SYS_openat2, root, name, &beneath, sizeof(beneath));
        require(found >= 0 || errno != EXDEV);
    }
    if (folder < 0 || tree_list(folder, &listing) < 0)
        return;
    for (int i = 0; i < listing.count; i++) {
        require(tree_path_enter(path, listing.entries[i]->d_name, &err));
        require_links_inside(root, path);
        tree_path_leave(path);
    }
}

static void remove_top(void)
{
    rmdir(top_path);
}

void fuzz_set_up(void)
{
    const char *temporary = getenv("TMPDIR");

    snprintf(top_path, sizeof(top_path), "%s/mayfly-fuzz-XXXXXX", temporary ? temporary : "/tmp");
    require(mkdtemp(top_path) && atexit(remove_top) == 0);
    top = open(top_path, O_RDONLY | O_CLOEXEC);
}

/* Stops a name that could lead out of the folder, or an entry that could go through a link, before
 * the writer acts on it. */
static int (*write_begin)(struct tree_sink *, const struct tree_entry *, struct error *);
static const struct manifest *written;

static int check_begin(struct tree_sink *sink, const struct tree_entry *entry, struct error *err)
{
    size_t count = written->count;

    require(!strchr(entry->name, '/') && strcmp(entry->name, "..") != 0);
    require(count == 1 || tree_compare_paths(written->entries[count - 2].path, entry->path) < 0);
    return write_begin(sink, entry, err);
}

static int receive(struct input *input, struct error *err)
{
    static const char *const exclude[] = {"*.o", "/cache/", "**/a/b", NULL};
    const uint8_t options = take8(input);
    const struct tree_filter filter = {exclude, options & 1, .skip_git = options & 2};
    SCOPED_MANIFEST struct manifest manifest = {0};
    struct copy_budget budget = {.limit = BUDGET};
    struct manifest_recorder recorder = {
        .manifest = &manifest, .budget = &budget, .next = &writer.sink};
    SCOPED_FD int agent = -1;
    SCOPED_LINK struct link link = LINK_OVER(socket_holding(*input, &agent), FRAME_DATA_MAX);

    tree_writer_init(&writer, &(struct tree_destination){top, "out", .guarded = true});
    written = &manifest;
    write_begin = writer.sink.begin;
    writer.sink.begin = check_begin;
    int status = tree_receive(&link, &filter, manifest_sink(&recorder), err);
    written = NULL;
    return tree_writer_finish(&writer, status, err);
}

bool fuzz_one(struct input *input)
{
    struct error err = {0};

    require(mkdirat(top, "neighbour", S_IRWXU) == 0 && mkdirat(top, "out", S_IRWXU) == 0 &&
            mkdirat(top, "out/.git", S_IRWXU) == 0 && symlinkat("../neighbour", top, "out/e") == 0);
    int status = receive(input, &err);
    SCOPED_FD int out = openat(top, "out", O_PATH | O_CLOEXEC);
    require_links_inside(out, &(struct tree_path){0});
    require(unlinkat(top, "neighbour", AT_REMOVEDIR) == 0);
    require(unlinkat(top, "out/.git", AT_REMOVEDIR) == 0);
    remove_entry(top, "out", 0);
    require(tree_is_empty(top));
    return status == 0 || refused(&err, ERROR_NONE);
}

static void seed_entry(uint16_t kind, const char *name, const char *target)
{
    const struct entry_header header = {kind, 0755, 5, 1700000000, 4};
    size_t size = sizeof(header) + strlen(name) + strlen(target) + 2;

    seed_bytes(&(struct frame_header){(uint32_t)size, FRAME_ENTRY, 0}, sizeof(struct frame_header));
    seed_bytes(&header, sizeof(header));
    seed_bytes(name, strlen(name) + 1);
    seed_bytes(target, strlen(target) + 1);
    if (kind == ENTRY_FILE) {
        seed_frame(FRAME_DATA, 0, "text", 4);
        seed_frame(FRAME_HOLE, 0, &(uint64_t){5000}, sizeof(uint64_t));
    }
    if (kind != ENTRY_FOLDER)
        seed_frame(FRAME_END, 0, "", 0);
}

void fuzz_seed(void)
{
    for (int git = 0; git <= 1; git++) {
        seed_number(0, 1);
        seed_entry(ENTRY_FOLDER, "", "");
        seed_entry(ENTRY_FOLDER, git ? ".git" : "data", "");
        seed_entry(ENTRY_FILE, "file", "");
        seed_frame(FRAME_END, 0, "", 0);
        seed_entry(ENTRY_SYMLINK, "going", "../neighbour");
        if (!git)
            seed_entry(ENTRY_HARD_LINK, "hard", "data/file");
        seed_entry(ENTRY_SYMLINK, "i", "./data/../j/file");
        seed_entry(ENTRY_SYMLINK, "j", "data/..");
        seed_entry(ENTRY_SPECIAL, "pipe", "");
        seed_frame(FRAME_END, 0, "", 0);
        seed_end();
    }
}
