/* Moves one file's content between an HTTP request and a sandbox. It passes through in pieces, so a
 * file of any size takes the same memory. */
#pragma once

#include "vmm/sandbox/file_call.h"
#include "vmm/server/multipart.h"

/* Answers with the content of `file`, a "read" of `path` that has just been opened. */
MUST_CHECK int file_transfer_send(struct exchange *x, struct file_call *file, const char *path,
                                  struct error *err);

/* Lets the request's body be as large as the sandbox could hold. */
void file_transfer_allow_body(struct exchange *x, const struct sandbox_entry *sandbox);
/* Completes `file`, a "write", with the request's body, or with the current part of `parts` if that
 * is not NULL. The guest keeps its old file unless all of the content arrives. */
MUST_CHECK int file_transfer_receive(struct exchange *x, struct multipart *parts,
                                     struct file_call *file, struct file_entry *written,
                                     struct error *err);
