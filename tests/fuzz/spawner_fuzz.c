/* The spawner, while a subverted server sends it any datagrams. Each is answered. No file that is
 * only for reading changes or gets a new name, and no file that was never granted is opened. */
#include <fcntl.h>
#include <ftw.h>
#include <netdb.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/fuzz/fuzz.h"
#include "vmm/base/buffer.h"
#include "vmm/base/fd.h"
#include "vmm/server/grants.h"
#include "vmm/server/spawner.h"

#define PARTS_MAX 6

/* A path is the test's folder and up to PARTS_MAX of these. That folder is PARTS_MAX deep. */
static const char *const parts[] = {
    "/state", "/runs", "/images", "/blob",         "/tool", "/link", "/policy", "/private",
    "/log",   "/..",   "/.",      ".000000000001", ".gz",   ".new",  "/",       "/absent"};
static const char *const protected_files[] = {"private", "policy", "tool/blob"};
static char top[] = "/tmp/mayfly-fuzz-XXXXXX";
static char here[PATH_MAX];

/* These stand in for all that would start a process or use the network. */
int stub(void);
int stub(void)
{
    return -1;
}

static int remove_one(const char *path, const struct stat *info, int kind, struct FTW *at)
{
    (void)info, (void)kind, (void)at;
    return remove(path);
}

static void remove_top(void)
{
    nftw(top, remove_one, 8, FTW_DEPTH | FTW_PHYS);
}

static void make_file(const char *name)
{
    SCOPED_FD int fd = open(name, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);

    require(fd_write_all(fd, "text", 4) == 0);
}

void fuzz_set_up(void)
{
    static const char *const folders[] = {"state", "state/runs", "state/images", "tool"};

    require(mkdtemp(top) && atexit(remove_top) == 0);
    SCOPED_FD int before = open(".", O_PATH | O_CLOEXEC);
    require(chdir(top) == 0);
    for (int i = 0; i < PARTS_MAX; i++)
        require(mkdir("d", 0700) == 0 && chdir("d") == 0);
    for (size_t i = 0; i < ARRAY_LEN(folders); i++)
        require(mkdir(folders[i], 0700) == 0);
    for (size_t i = 0; i < ARRAY_LEN(protected_files); i++)
        make_file(protected_files[i]);
    make_file("state/images/blob");
    make_file("log");
    require(symlink("..", "tool/link") == 0 && getcwd(here, sizeof(here)));

    char path[PATH_MAX];
    require(setenv("MAYFLY_HOME", realpath("state", path), 1) == 0);
    grants_add_path(GRANT_IMAGE, realpath("state/images", path));
    grants_add_path(GRANT_READ, realpath("policy", path));
    grants_add_path(GRANT_READ, realpath("tool", path));
    grants_add_path(GRANT_WRITE, realpath("log", path));
    require(fchdir(before) == 0);
}

static void take_path(struct input *input, char path[PATH_MAX])
{
    const uint8_t count = take8(input);
    char *end = stpcpy(path, count == 0 ? "" : here);

    if (count == UINT8_MAX)
        memset(path, 'x', PATH_MAX);
    for (int i = 0; count < UINT8_MAX && i < count % (PARTS_MAX + 1); i++)
        end = stpcpy(end, parts[take8(input) % ARRAY_LEN(parts)]);
}

static void check_files(int opened)
{
    SCOPED_FD int folder = open(here, O_PATH | O_CLOEXEC);
    struct stat given = {0};
    struct stat info;

    require(opened < 0 || fstat(opened, &given) == 0);
    for (size_t i = 0; i < ARRAY_LEN(protected_files); i++) {
        require(fstatat(folder, protected_files[i], &info, 0) == 0);
        require(info.st_size == 4 && info.st_nlink == 1);
        require(given.st_ino != info.st_ino ||
                (i > 0 && (fcntl(opened, F_GETFL) & O_ACCMODE) == O_RDONLY));
    }
}

static bool send_one(struct input *input)
{
    struct spawner_request request = {0};
    SCOPED_MESSAGE_FDS struct message_fds fds = {0};
    SCOPED_MESSAGE_FDS struct message_fds given = {0};
    struct spawner_reply reply;
    int ends[2];

    request.op = take8(input);
    request.number = take32(input);
    const size_t missing = take8(input);
    const size_t fd_count = take8(input) % MESSAGE_FDS_MAX;
    take_path(input, request.texts[0]);
    take_path(input, request.texts[1]);
    require(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0);
    SCOPED_FD int ours = ends[0];
    for (fds.fds[fds.count++] = ends[1]; fds.count <= fd_count;)
        fds.fds[fds.count++] = open(here, O_PATH | O_CLOEXEC);

    spawner_serve(&request, sizeof(request) - missing, &fds);
    require(message_receive(ours, &reply, sizeof(reply), &given, MSG_DONTWAIT) == sizeof(reply));
    require(reply.error.code || (missing == 0 && request.op < SPAWNER_OP_COUNT));
    check_files(given.count > 0 ? given.fds[0] : -1);
    return !reply.error.code;
}

bool fuzz_one(struct input *input)
{
    bool accepted = true;

    for (int i = 0; i < 4 && input->size > 0; i++)
        accepted &= send_one(input);
    return accepted;
}

static void seed_request(enum spawner_op op, uint32_t flags, const char *paths, size_t size)
{
    seed_number(op, 1);
    seed_number(flags, 4);
    seed_number(0, 2);
    seed_bytes(paths, size);
}

void fuzz_seed(void)
{
    seed_request(SPAWNER_OPEN, O_RDONLY, "\1\6\0", 3);
    seed_request(SPAWNER_OPEN, O_RDONLY, "\2\4\3\0", 4);
    seed_end();
    seed_request(SPAWNER_OPEN, O_WRONLY | O_CREAT, "\3\10\13\14\0", 5);
    seed_request(SPAWNER_RENAME, 0, "\3\10\13\14\2\10\13", 7);
    seed_request(SPAWNER_UNLINK, 0, "\2\10\13\0", 4);
    seed_end();
    seed_request(SPAWNER_CHECK_LOG, 0, "\1\10\1\6", 4);
    seed_end();
}
