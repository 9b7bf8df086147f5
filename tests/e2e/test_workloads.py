"""Real programs, from an image of Debian packages, behave as they do on a host."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from harness import ROOT
from trees import write_files

ROOMY = ("--timeout", "20m", "--memory", "1G")


@pytest.fixture(scope="session")
def image(shared_home):
    subprocess.run([ROOT / "images/recipe", "import", Path(__file__).with_name("workloads")],
                   env={**os.environ, "MAYFLY_HOME": str(shared_home)}, check=True)
    return ("--image", "workloads", *ROOMY)


@pytest.mark.long
@pytest.mark.once
def test_git_as_a_user_who_can_sudo(mayfly, tmp_path):
    write_files(tmp_path / "project", {"a": "1\n"})
    script = """set -e; git init -q; git add a; git -c user.name=A -c user.email=a@localhost \
        commit -qm First; git gc -q; git clone -q . /tmp/clone; git -C /tmp/clone log --format=%s
        sudo -n sh -c 'id -un; git config --system a.b c'; git config a.b"""
    seen = mayfly.output(script, "--user", "user", "--in", "project:/task", "--out", "/task:back")
    assert seen.split() == ["First", "root", "c"]
    assert (tmp_path / "back/.git/HEAD").read_text().startswith("ref: ")


@pytest.mark.long
def test_venv_and_pip(mayfly, tmp_path):
    write_files(tmp_path / "wheel", {
        "hello.py": "print('installed')",
        "hello-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: hello\nVersion: 1\n",
        "hello-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
        "hello-1.dist-info/RECORD": ""})
    script = """set -e; python3 -m zipfile -c hello-1-py3-none-any.whl wheel/*
        python3 -m venv --without-pip env; pip --python env/bin/python install -q --no-index *.whl
        env/bin/python -m hello"""
    assert mayfly.output(script, *ROOMY, "--user", "user", "--in", "wheel") == "installed\n"


@pytest.mark.long
def test_gcc_builds_and_runs_a_threaded_program(mayfly, image, tmp_path):
    write_files(tmp_path / "src", {
        "Makefile": "all: main.c libadd.so\n\t$(CC) -O2 -pthread -o main $< -L. -ladd\n"
                    "libadd.so: add.c\n\t$(CC) -O2 -shared -fPIC -o $@ $<\n",
        "add.c": "_Atomic long sum;\n"
                 "void *add(void *n) { for (long i = 1; i <= (long)n; i++) sum += i; return 0; }\n",
        "main.c": """#include <pthread.h>
            #include <stdio.h>
            extern _Atomic long sum;
            void *add(void *);
            int main(void) {
                pthread_t threads[4];
                for (int i = 0; i < 4; i++) pthread_create(&threads[i], 0, add, (void *)100000);
                for (int i = 0; i < 4; i++) pthread_join(threads[i], 0);
                printf("%ld\\n", sum);
            }"""})
    script = "cd src && make -s -j2 && LD_LIBRARY_PATH=. ./main"
    done = mayfly.sh(script, *image, "--cpus", "2", "--in", "src")
    assert (done.stdout, done.stderr) == ("20000200000\n", "")


NODE_PROGRAM = """
const fs = require("fs"), http = require("http"), os = require("os");
const {once} = require("events");
const {Worker} = require("worker_threads");
(async () => {
  const watcher = fs.watch("."), changed = once(watcher, "change");
  await fs.promises.writeFile("note", require("zlib").gzipSync("text"));
  console.log((await changed)[1]);
  watcher.close();
  const server = http.createServer((request, response) => response.end("served"));
  await once(server.listen(0), "listening");
  const [response] = await once(http.get(`http://localhost:${server.address().port}`), "response");
  console.log(String((await once(response, "data"))[0]));
  server.close();
  const worker = new Worker("require('worker_threads').parentPort.postMessage(42)", {eval: true});
  console.log((await once(worker, "message"))[0]);
  console.log(String(require("child_process").execSync("zcat <note")));
  console.log(os.cpus().length, os.userInfo().username, Object.keys(os.networkInterfaces())[0]);
  console.log(new WebAssembly.Memory({initial: 1}).buffer.byteLength);
})();
"""


@pytest.mark.long
def test_node(mayfly, image):
    done = mayfly.run(*image, "--user", "user", "node", "-", input=NODE_PROGRAM)
    assert done.stdout.split() == ["note", "served", "42", "text", "1", "user", "lo", "65536"]
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.long
def test_sqlite_with_writers_in_several_processes(mayfly, image):
    script = """set -e; sqlite3 db 'pragma journal_mode=wal; create table t(n)'
        for writer in 1 2 3; do
            seq -f 'insert into t values(%g);' 200 | sqlite3 -cmd '.timeout 300000' db &
        done; wait
        sqlite3 db 'vacuum; pragma integrity_check; select count(*), sum(n) from t'"""
    assert mayfly.output(script, *image).split() == ["wal", "ok", "600|60300"]


# The parts of CPython's own suite that lean hardest on the kernel. Of the two largest, only the
# cases that start processes or use sockets and pipes.
CPYTHON_SUITES = {
    "os": ["test_os"],
    "subprocess": ["test_subprocess", "-i", "*NoPoll*"],
    "signal": ["test_signal"],
    "socket": ["test_socket"],
    "threading": ["test_threading"],
    "multiprocessing": ["test_multiprocessing_fork", "-m", "WithProcessesTest*"],
    "asyncio": [f"test_asyncio.test_{part}" for part in
                ["events", "server", "sock_lowlevel", "streams", "subprocess", "unix_events"]],
    "mmap": ["test_mmap"],
    "pty": ["test_pty"],
    "shutil": ["test_shutil"],
}


@pytest.mark.long
@pytest.mark.parametrize("suite", CPYTHON_SUITES)
def test_cpython_regression_suite(mayfly, image, suite):
    # -w repeats the cases that failed: some allow less time than an emulated guest needs.
    done = mayfly.run(*image, "--user", "user", "python3", "-m", "test", "-wW", "--timeout=1100",
                      *CPYTHON_SUITES[suite], timeout=1300)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-8000:]
    assert re.search(r"^All \d+ tests OK|^1 test OK|then SUCCESS", done.stdout, re.MULTILINE)
