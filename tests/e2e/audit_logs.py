"""Fills, reads and alters audit logs for tests. A dry run writes three records, with no VM."""

import hashlib
import hmac
import json
import os
import re


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def fill(governed, requests, *args):
    for _ in range(requests):
        done = governed("run", "--dry-run", *args, "true")
        assert done.returncode == 0, done.stderr


def verified(governed, *args):
    done = governed("audit", "verify", "--json", *args)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def shown(governed, *args):
    done = governed("audit", "show", "--json", *args)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def head_file(governed):
    return governed.mayfly.home / "audit-heads" / sha256(bytes(governed.log.resolve()))


def sealed(line, key=None):
    """The line with its hash worked out afresh, as the manual describes it."""
    body = line[:line.rindex(b',"hash"')]
    digest = hmac.new(key, body, "sha256").hexdigest() if key else sha256(body)
    return body + b',"hash":"%s"}\n' % digest.encode()


def backdate(governed, key=None):
    """Makes a log that has no key one that was written long ago, under `key`, with no head."""
    lines = []
    for line in governed.log.read_bytes().splitlines():
        if lines:
            line = re.sub(rb'(?<="prev":")\w+', json.loads(lines[-1])["hash"].encode(), line)
        if key:
            key_id = hmac.new(key, b"mayfly audit key", "sha256").hexdigest()[:16]
            line = line.replace(b',"prev"', b',"key":"%s","prev"' % key_id.encode())
        lines.append(sealed(b'{"time":"2020-01-01' + line[19:], key))
    governed.log.write_bytes(b"".join(lines))
    os.utime(governed.log, (0, 0))
    head_file(governed).unlink()
