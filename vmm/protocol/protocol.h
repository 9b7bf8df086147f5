/*
 * The protocol between the host and the agent. The host opens every connection, and trusts nothing
 * that it reads.
 *
 * A connection carries frames: a header, then `size` bytes that are JSON, one of the structs below,
 * or raw data. Integers are little-endian. A connection whose first frame is PUT, GET, LAYER or
 * FILE serves that one transfer, with vsock's own flow control. Any other is a control connection,
 * which carries any number of processes. Their streams use credit for flow control, so both sides
 * always read a control connection, and a stalled stream delays no other message.
 */
#pragma once

#include <stdint.h>

#define PROTOCOL_VERSION 1
/* A resumed guest runs the agent that it was saved with, so the version above cannot change. Raise
 * this when the agent gains a request or a member, and have the host check the guest's level
 * (vmm/supervisor/save.h) before it relies on that. */
#define AGENT_LEVEL 1
#define PROTOCOL_PORT 1024

/* The largest payloads: of a request from the host, and of any other frame. */
#define FRAME_REQUEST_MAX (16U << 20)
#define FRAME_DATA_MAX (256U << 10)

/* The credit that each stream of a process starts with, in bytes. */
#define STREAM_WINDOW (1U << 20)
/* The most that an output stream may carry after STOP. That output needs no credit. */
#define STREAM_TAIL_MAX (2U << 20)

/* The Nth volume starts N strides into /dev/vdc, as in virtio/volumes.h. */
#define VOLUMES_MAX 8
#define VOLUME_STRIDE (INT64_C(1) << 41)

struct frame_header {
    uint32_t size;
    uint32_t type;
    uint32_t id; /* the process, as numbered by the host; otherwise 0 */
};

/* ">" is from the host, and "<" from the agent. */
enum frame_type {
    FRAME_HELLO = 1, /* > struct hello. Until it has succeeded, only PING and PREWARM are served. */
    FRAME_WELCOME,   /* < the version, as a uint32_t: the kernel is reseeded and the clock set */
    FRAME_PING,      /* > */
    FRAME_PONG,      /* < */
    FRAME_FAILED,    /* < {code, message}: the answer to a request that was not carried out */
    FRAME_USAGE,     /* > empty; < struct guest_usage */
    FRAME_DETACH,    /* <> before a save: the answer is the last that this connection will carry */
    FRAME_PREWARM,   /* > for an idle VM: speeds up its first command. Answered by PONG. */

    /* > {command, env, workdir, make_workdir, user, user_optional, login, merge_stderr, terminal:
     * {rows, columns}}. With `user_optional`, root replaces a user that the image lacks. With
     * `login`, `workdir` starts at the user's home, and USER and LOGNAME are set. */
    FRAME_START = 16,
    /* > moves a process to this connection. Each output gets a fresh window of credit, less the
     * bytes that the host still holds (an optional payload of two uint32_t). stdin's credit is
     * unchanged. */
    FRAME_ATTACH,
    FRAME_STARTED, /* < the pid, as a uint32_t. Answers START and ATTACH, before all else. */
    FRAME_STDIN,   /* > data; an empty frame ends the stream */
    FRAME_STDOUT,  /* < the same */
    FRAME_STDERR,  /* < the same */
    FRAME_CREDIT,  /* <> struct credit */
    FRAME_CLOSE,   /* > a stream's frame type, as a uint32_t: its reader has gone */
    /* > a signal for the process group, as a uint32_t. SIGKILL and SIGTERM go to all that the
     * process started. Those two and STOP work even after the process and its streams have ended.
     */
    FRAME_SIGNAL,
    FRAME_RESIZE, /* > struct terminal_size */
    FRAME_STOP,   /* > kills all that the process started, and ends its streams once drained */
    /* < {exit_code or signal, oom_kills, stdout_left, stderr_left}. Output may follow, until the
     * streams end. The `_left` counts say how much of it was written before the exit. */
    FRAME_EXITED,

    /* With `quiesce`, a transfer first kills every process. With `sync`, it writes back the
     * page cache. */
    FRAME_PUT = 32, /* > {path, user}, then a tree. DONE answers, with the path without links. */
    /* > {path, exclude, split_links, skip_git, quiesce, prune}. Answered by a tree. With `prune`,
     * it leaves out what .gitignore files ignore, but for a list that follows in DATA, then DONE.
     * Its items are in the order of the tree: an enum kept_kind as a byte, a path and a NUL. */
    FRAME_GET,
    FRAME_LAYER, /* > {omit: paths, quiesce}. Answered by an OCI layer tar in DATA, then DONE. */
    FRAME_DONE,

    /*
     * > {call, path, user, user_optional}, with paths that start at the user's home. Answered as
     * below, and then by DONE. An entry is an ITEM of {path, mode, size, seconds, nanoseconds,
     * owner, group, metadata, target, is_folder}.
     *
     *   stat, make_folder, move {destination}   the entry
     *   remove                                  nothing more
     *   list {depth}                            entries
     *   read                                    the entry, then DATA
     *   write {metadata}, then DATA and DONE    the entry
     *   watch {recursive, entries}              ITEMs of {name, change, entry}, without end. A PING
     *                                           is answered after all the changes before it.
     */
    FRAME_FILE = 40,
    FRAME_ITEM,

    /* A tree is one entry: ENTRY, its content, END. A file's content is DATA and HOLE frames, and
     * a folder's is entries, in strcmp() order. FAILED may take the place of any frame. */
    FRAME_ENTRY = 48, /* struct entry_header, the name, a NUL, a link's target, a NUL */
    FRAME_DATA,
    FRAME_HOLE, /* a count of zero bytes, as a uint64_t */
    FRAME_END,

    /* > {bundle, intercepts, ports: {PORT: service}, addresses}, on a connection of its own.
     * Answered by DONE. The relay then uses this connection to ask for egress connections (see
     * relay.h), and takes further `ports` and `addresses` on it. It lasts until this connection
     * ends, or another replaces it. With no `bundle`, the guest only stops trusting its earlier CA.
     */
    FRAME_EGRESS = 56,

    /* > a TCP port, as a uint16_t, on a connection of its own. The agent dials it on 127.0.0.1, and
     * then on ::1. It answers with one zero byte, after which the connection is the server's, or
     * else it closes the connection. Send nothing before that byte. */
    FRAME_PORT = 63,

    /*
     * > {volumes, user}, with the spec's list (volume_mounts.h): mounts each, or checks that one
     * which is mounted already has not changed. > {frozen}: freezes or thaws those that are
     * writable. DONE answers. With `quiet`, nothing does, even after a failure.
     */
    FRAME_VOLUMES = 44,
    /*
     * > {volume, call, path, force, uid, gid, mode, depth}, on a connection of its own. `volume` is
     * an id, and paths start at its root. Answered as below, and then by DONE. An entry is an ITEM
     * of {path, mode, size, uid, gid, target, atime, mtime, ctime}, with times in milliseconds.
     *
     *   stat, change, make_folder   the entry      list     entries
     *   write, then DATA and DONE   the entry      read     DATA
     *                                              remove   nothing more
     */
    FRAME_VOLUME_FILE,

    /*
     * > {mounts}, on a connection of its own, before a build's command. DONE answers. LAYER undoes
     * them. Each is {type, target, read_only}, and by its type:
     *
     *   bind    {source}, below BUILD_SOURCES          file    {content, uid, gid, mode}
     *   cache   {source, uid, gid, mode}, where any    tmpfs   {size}
     *           `source` is a volume's mount point
     */
    FRAME_BUILD_MOUNTS = 60,

    FRAME_REQUEST = 64, /* never sent to a guest: see vmm/sandbox/control.h */
};

/* The id of a HELLO frame for an image build: the guest keeps every change where LAYER finds it. */
#define HELLO_BUILDS 1

/* Where the image of a build's command holds the sources of its bind mounts. /dev hides it. */
#define BUILD_SOURCES "/dev/.mayfly-sources"

/* The payload of the host's DETACH, as a uint32_t, if it has one: write back the scratch disk, and
 * hold every write to it until the next HELLO. */
#define DETACH_FREEZES_DISK 1U

struct hello {
    uint64_t version;
    int64_t time; /* nanoseconds since 1970 */
    unsigned char entropy[64];
};

/* Bytes in use. */
struct guest_usage {
    uint64_t memory;
    uint64_t cache;
    uint64_t disk;
};

struct credit {
    uint32_t stream; /* its frame type */
    uint32_t bytes;
};

struct terminal_size {
    uint16_t rows;
    uint16_t columns;
};

enum kept_kind {
    KEPT_FILE = 'f',
    KEPT_REPOSITORY = 'r', /* a folder in which the rules from above it do not apply */
};

enum entry_kind {
    ENTRY_FILE = 1,
    ENTRY_FOLDER,
    ENTRY_SYMLINK,
    ENTRY_HARD_LINK, /* its target is the path, within the tree, of an earlier file */
    /* These only name what the source left out. They have no content. */
    ENTRY_SPECIAL, /* a device, a socket or a FIFO */
    ENTRY_GIT,     /* a .git, with `skip_git` */
};

struct entry_header {
    uint16_t kind;
    uint16_t mode; /* the nine permission bits */
    uint32_t mtime_nanoseconds;
    int64_t mtime_seconds;
    uint64_t size; /* the expected size, so that a file that is too large is refused at once */
};
