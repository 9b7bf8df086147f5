"""-t, driven through a terminal of the host."""

import fcntl
import os
import select
import signal
import struct
import termios

import pytest
from harness import PATIENCE, wait_until


class Terminal:
    def __init__(self, mayfly, *args, command="run"):
        self.master, self.slave = os.openpty()
        self.modes = termios.tcgetattr(self.slave)
        self.seen = b""
        self.resize(31, 97)
        self.task = mayfly.popen(
            command, *args, stdin=self.slave, stdout=self.slave, stderr=self.slave,
            start_new_session=True, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.task.kill()
        self.task.wait()
        os.close(self.master)
        os.close(self.slave)

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def expect(self, text):
        while text not in self.seen:
            assert select.select([self.master], [], [], PATIENCE)[0], self.seen
            self.seen += os.read(self.master, 4096)
        self.seen = self.seen.partition(text)[2]

    def is_restored(self):
        return termios.tcgetattr(self.slave) == self.modes


def test_keys_size_and_ctrl_c(mayfly):
    script = """trap 'stty size' WINCH; trap 'echo stopped; exit 3' INT
        echo "$TERM $(tty) $(stty size)" >/dev/tty; read -r line; echo "got $line" >/dev/stderr
        while :; do sleep 0.1; done"""
    with Terminal(mayfly, "-t", "--user", "user", "sh", "-c", script) as terminal:
        terminal.expect(b"xterm /dev/pts/0 31 97\r\n")
        os.write(terminal.master, b"hellp\x7fo\r")
        terminal.expect(b"got hello\r\n")
        terminal.resize(40, 120)
        terminal.expect(b"40 120\r\n")
        os.write(terminal.master, b"\x03")
        terminal.expect(b"stopped")
        assert terminal.task.wait(PATIENCE) == 3 and terminal.is_restored()


@pytest.mark.once
def test_terminal_is_restored_after_a_signal(mayfly):
    with Terminal(mayfly, "-t", "sleep", "300") as terminal:
        wait_until(lambda: not terminal.is_restored())
        terminal.task.terminate()
        assert terminal.task.wait(PATIENCE) == -signal.SIGTERM and terminal.is_restored()


@pytest.mark.once
def test_without_t_a_terminal_is_not_read(mayfly):
    with Terminal(mayfly, "sh", "-c", "echo $(wc -c) $(tty)") as terminal:
        os.write(terminal.master, b"typed ahead\n")
        terminal.expect(b"0 not a tty")


@pytest.mark.once
def test_piped_input_reaches_the_terminal_and_ends(mayfly):
    result = mayfly.result("test -t 0 && wc -c && seq 3000", "-t", input=b"one\ntwo")
    assert result["ok"] and result["stderr"] == ""
    assert result["stdout"].endswith("7\r\n" + "".join(f"{n}\r\n" for n in range(1, 3001)))


@pytest.mark.once
@pytest.mark.parametrize("typed, shown, status", [
    (b"", "exit", 0),
    (b"sleep 0.3; cat; cat; echo $((6 * 7))\n", "42\r\n", 0),
    (b"echo $((6 * 7)); (exit 3)", "42\r\n", 3),
])
def test_a_shell_ends_with_its_input(mayfly, typed, shown, status):
    result = mayfly.json("-t", "--timeout", "2m", "bash", input=typed)
    assert result["exit_code"] == status and shown in result["stdout"], result
