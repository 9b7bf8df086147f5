#include "tests/fuzz/fuzz.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/buffer.h"
#include "vmm/base/fd.h"

#define WATCHED_FDS 64

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static struct buffer seed;
static const char *seed_folder;

struct input take_bytes(struct input *input, size_t size)
{
    struct input part = {input->data, MIN(size, input->size)};

    input->data += part.size;
    input->size -= part.size;
    return part;
}

struct input take_text(struct input *input)
{
    struct input text = take_bytes(input, strnlen((const char *)input->data, input->size));

    take_bytes(input, 1);
    return text;
}

void take_copy(struct input *input, void *data, size_t size)
{
    struct input part = take_bytes(input, size);

    memset(mempcpy(data, part.data, part.size), 0, size - part.size);
}

uint64_t take(struct input *input, size_t width)
{
    uint64_t number = 0;

    take_copy(input, &number, width);
    return number;
}

void seed_bytes(const void *data, size_t size)
{
    buffer_append(&seed, data, size);
}

void seed_number(uint64_t number, size_t width)
{
    seed_bytes(&number, width);
}

void seed_json(const char *text)
{
    for (; *text; text++)
        seed_bytes(*text == '\'' ? "\"" : text, 1);
}

void seed_end(void)
{
    static unsigned count;
    char path[PATH_MAX];

    snprintf(path, sizeof(path), "%s/seed-%u", seed_folder, count++);
    SCOPED_FD int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);
    require(fd_write_all(fd, seed.data, seed.size) == 0);
    if (!fuzz_one(&(struct input){(const uint8_t *)seed.data, seed.size}))
        fuzz_fail(path, 1, "the seed is accepted");
    buffer_free(&seed);
}

void fuzz_fail(const char *file, int line, const char *condition)
{
    fprintf(stderr, "%s:%d: this does not hold: %s\n", file, line, condition);
    abort();
}

bool refused(const struct error *err, enum error_code code)
{
    if (seed_folder)
        fprintf(stderr, "refused: %s\n", err->message);
    require(err->code && (!code || err->code == code));
    for (const char *at = err->message; *at; at++)
        require((unsigned char)*at >= ' ');
    return false;
}

int memory_file(void)
{
    int fd = memfd_create("fuzz", MFD_CLOEXEC);

    require(fd >= 0);
    return fd;
}

void fill_file(int fd, const void *data, size_t size)
{
    require(fd_write_at(fd, data, size, 0) == 0 && ftruncate(fd, (off_t)size) == 0);
}

int socket_holding(struct input bytes, int *peer)
{
    int pair[2];

    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, pair) == 0);
    require(fd_write_all(pair[1], bytes.data, bytes.size) == 0 && shutdown(pair[1], SHUT_WR) == 0);
    *peer = pair[1];
    return pair[0];
}

UNTRACED static int count_closed_fds(void)
{
    struct pollfd fds[WATCHED_FDS];
    int count = 0;

    for (int fd = 0; fd < WATCHED_FDS; fd++)
        fds[fd] = (struct pollfd){.fd = fd};
    require(TEMP_FAILURE_RETRY(poll(fds, WATCHED_FDS, 0)) >= 0);
    for (int fd = 0; fd < WATCHED_FDS; fd++)
        count += fds[fd].revents == POLLNVAL;
    return count;
}

__attribute__((weak)) void fuzz_set_up(void)
{
}

/* `TARGET --seeds FOLDER` writes the seeds and exits. Other arguments are libFuzzer's. */
int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    signal(SIGPIPE, SIG_IGN);
    fuzz_set_up();
    if (*argc == 3 && strcmp((*argv)[1], "--seeds") == 0) {
        seed_folder = (*argv)[2];
        fuzz_seed();
        exit(0);
    }
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    int closed = count_closed_fds();

    fuzz_one(&(struct input){data, size});
    require(count_closed_fds() == closed);
    return 0;
}
