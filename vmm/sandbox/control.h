/*
 * The control protocol: what front ends say to a sandbox's supervisor.
 *
 * Each operation has a Unix stream connection of its own, which carries the agent's frames
 * (vmm/protocol/protocol.h). The first is a REQUEST: JSON with "version", "op" and the members
 * below. The answer is DONE, with a JSON object, or FAILED. FAILED may also take the place of any
 * later frame, and is always the last. Once the sandbox has ended its code is ERROR_SESSION_ENDED,
 * unless the host failed. Requests and answers only ever gain members, since a supervisor can be
 * older than its client. Times are nanoseconds. Strings may hold any byte but NUL.
 *
 * Any request may have "by", which tells the audit log who asked, if that is not the owner.
 *
 * While the VM is being saved, only info, wait, kill, logs and the lists are served. Others wait.
 *
 * The sandbox:
 *   info      -> {samples: [{time, cpu_percent, memory, cache, disk}]}, oldest first
 *   extend    {timeout, only_later}: it expires `timeout` from now, within its lifetime
 *   allow     {opens}: applies the folder's GRANT_FILE, which has hosts if `opens`. With
 *             `only_check`, only fails if the session may not be given more work.
 *   wait      -> the end report, once the VM has gone and the sandbox's folder says so
 *   kill      {reason, error} -> the same. The reason is a word for the audit log. With `error`,
 *             the sandbox ends as having failed with that.
 *   pause     {disk_only}: saves the VM in the sandbox's folder and ends. Answered once the folder
 *             is unlocked. Where memory cannot be saved, it stops the VM instead -> {frozen}.
 *   resume    {timeout, by}: lets a frozen VM run. Until then, what needs the guest fails.
 *   snapshot  {id, name, for_fork, disk_only}: saves the VM in the store, and runs on.
 *             One that is `for_fork` is outside the quota, and expires within minutes.
 *   hold      -> DONE. The session is not idle for as long as this connection stays open.
 *   connect   {call, path}, for the audit log. After DONE the connection leads to the agent, for
 *             one PUT, GET or LAYER. Send nothing before DONE.
 *   port      {port, peer, withdrawn}: after DONE the connection leads to that TCP port of the
 * guest. Send nothing before DONE. Fails with ERROR_CLOSED if nothing listens. `peer` is the
 *             client's address. With `withdrawn`, the caller only wants its denial recorded.
 *
 * The end report is {reason, by, error: {code, message}, denials, cpu_time, max_memory, totals},
 * and `volume_error` if the guest did not write its volumes back.
 * usage_file.h describes the totals.
 *
 * Commands. A TARGET is one of {process}, the number that the supervisor gave it, {pid} or {tag}.
 *   exec      {command, env, workdir, user, terminal: {rows, columns}, merge_stderr, timeout, tag,
 *             note} -> {process, pid, terminal, started}, and the connection is then attached.
 *             Without the flag `input`, stdin is empty. With `login`, the default user is "user"
 *             if the image has one, and `workdir` starts at the user's home. With `owned`, the
 *             command is killed if this connection ends. With `detach`, it is not attached.
 *   attach    TARGET -> the same. Output that no client has had yet comes first.
 *   input     TARGET and {only_close} -> DONE. Then STDIN frames, of which an empty one closes
 *             stdin. A PING is answered when all that came before it has gone to the guest.
 *   signal    TARGET and {signal}
 *   resize    TARGET and {terminal}
 *   commands  -> {commands: [{pid, tag, note}]}: those that run, and have a note
 *   logs      {follow} -> DONE, then STDOUT, STDERR and HOLE frames, then END. This is the output
 *             that came while no client was attached. With `follow`, END awaits the sandbox's.
 *
 * An attached connection gets STDOUT and STDERR frames, and returns CREDIT for them. A HOLE says
 * how many bytes were dropped, or 0 if that is not known. Last comes EXITED: {exit_code or signal,
 * limit ("timeout" or "cpu_time"), oom_kills, out_of_memory, ended, cpu_time, max_memory, denials,
 * egress_error}. The client may send SIGNAL, RESIZE and CLOSE.
 *
 * Files:
 *   file      {call, path, user, arguments}: one of the calls of FRAME_FILE. There is no DONE to
 *             begin with: the frames that follow are those of that call, checked, and with text
 *             made valid UTF-8. A watch first sends a PONG, when it is in place.
 *
 * The code interpreter. A context is a named process that runs cells in one language. Each built-in
 * language has a default context that always exists: see cell_language.h.
 *   cell      {context, language, code, env}, or {language, workdir} with no `context` to make a
 * new one. A `context` that is the default one of `language` is made if need be. Waits for the
 * context's turn, which lasts until this connection ends, and starts its process if need be. ->
 * {context, language, workdir, cell, fresh, mid_line}, then attached. `fresh` says that the ready
 * line is still to come, and `mid_line` that the first line is the tail of one. The client may send
 * an ITEM: {workdir} corrects that, and {remove} removes a context that could not start. contexts
 * -> {contexts: [{id, language, workdir}]} reset     {context, remove}: kills its process
 *
 * The process that starts a supervisor has one more connection to it: see launch.h.
 */
#pragma once

#include <poll.h>

#include "vmm/protocol/link.h"

#define CONTROL_VERSION 1
/* The largest payload in either direction. */
#define CONTROL_FRAME_MAX (40U << 20)

#define CONTROL_COMMANDS_MAX 256
#define CONTROL_ATTACHED_MAX 256
/* Further file calls wait for their turn, and further watches are refused. */
#define CONTROL_FILE_CALLS_MAX 32
#define CONTROL_WATCHES_MAX 32
#define CONTROL_CONTEXTS_MAX 36 /* four of them are the built-in languages' */
#define DEFAULT_CONTEXT "default"

/* How long a session's guest may take to reply. It may be short of memory, or emulated. */
#define GUEST_ANSWER_TIMEOUT (60 * SECOND)

/* These queue a frame. control_put() takes `value`, and NULL is an empty object. */
MUST_CHECK int control_put(struct link *link, uint32_t type, json_object *value, struct error *err);
MUST_CHECK int control_put_request(struct link *link, const char *op, json_object *request,
                                   struct error *err);

/* Sends what the socket takes now, and returns what to poll it for. If the peer has closed its end,
 * the queue is dropped: reading then finds what it last said. */
struct pollfd control_send_queued(struct link *link);

/* Checks a first frame. Returns the request, which has an "op". */
MUST_CHECK json_object *control_read_request(const struct frame *frame, struct error *err);

/* Waits for the next frame. FAILED becomes `err`, and so does the end of the connection, as
 * ERROR_SESSION_ENDED. */
MUST_CHECK int control_receive(struct link *link, struct frame *frame, struct error *err);
/* The same without waiting or reading: returns 1 with a frame, or 0. */
MUST_CHECK int control_next(struct link *link, struct frame *frame, struct error *err);
/* Waits for DONE, and returns its object. */
MUST_CHECK json_object *control_answer(struct link *link, struct error *err);
/* Rewords an error of link.h, whose peer is a guest, for a peer that is a supervisor. Returns -1.
 */
int control_fail_link(struct error *err);

/* An error as {code, message}, and back. control_error_read() returns false if `value` is NULL. */
json_object *control_error_json(const struct error *error);
bool control_error_read(json_object *value, struct error *error);

#define fail_ended(err) fail(err, ERROR_SESSION_ENDED, "the sandbox has ended")
