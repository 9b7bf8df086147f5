"""The examples in --help, and the man pages and completions that are made from it."""

import os
import pty
import re
import select
import subprocess
import sys
import termios

import pytest
from harness import BUILD, PATIENCE, ROOT, Mayfly
from installing import helps, options, section, succeeded

pytestmark = pytest.mark.once


@pytest.fixture(scope="module")
def texts(shared_home):
    found = helps(Mayfly(shared_home, ROOT))
    commands = {(path.stem,) for path in (ROOT / "vmm/cli/commands").glob("*.c")}
    assert commands | {("image", "build"), ("key", "revoke")} <= set(found)
    return found


@pytest.fixture(scope="module")
def share(tmp_path_factory):
    folder = tmp_path_factory.mktemp("share")
    subprocess.run([sys.executable, "-B", ROOT / "tools/packaging/manuals.py", BUILD / "mayfly",
                    folder], check=True)
    return folder


def bash(mayfly, script):
    return succeeded(Mayfly(mayfly.home, mayfly.cwd, "bash")(
        "-e", "-o", "pipefail", "-c", script, env={"PATH": f"{BUILD}:{os.environ['PATH']}"}))


@pytest.mark.no_vm
def test_every_command_has_examples_whose_options_it_takes(mayfly, texts):
    # With --help after them, a command reads its options and does nothing.
    stand_ins = """docker() { :; }
        git() { :; }
        mayfly() {
            local words=()
            while [ $# -gt 0 ] && [ "$1" != -- ]; do words+=("$1"); shift; done
            command mayfly "${words[@]}" --help
        }
    """
    for words, text in texts.items():
        examples = section(text, "Examples")
        assert " ".join(("mayfly", *words)) in examples
        bash(mayfly, stand_ins + examples)


def test_the_examples_of_run_that_need_no_network(mayfly, tmp_path, texts):
    (tmp_path / "data.csv").write_text("b\na\n")
    (tmp_path / "src").mkdir()
    (tmp_path / "src/a.py").write_text("old\n")
    bash(mayfly, "\n".join(re.findall(r".* --in .*", section(texts["run", ], "Examples"))))
    assert (tmp_path / "sorted.csv").read_text() == "a\nb\n"
    assert (tmp_path / "review/files/a.py").read_text() == "new\n"


def man(share, section, name):
    """The page as `man` would show it, 200 columns wide, with every warning of groff's on."""
    done = subprocess.run(["groff", "-k", "-t", "-man", "-Tutf8", "-P-cbou", "-rLL=200n", "-ww",
                           share / f"man/man{section}/{name}.{section}"],
                          env={"PATH": os.environ["PATH"], "LC_ALL": "C.UTF-8"}, text=True,
                          capture_output=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.no_vm
def test_each_man_page_says_all_that_the_help_does(share, texts):
    for words, text in texts.items():
        page = " ".join(man(share, "1", "-".join(("mayfly", *words))).split())
        for line in text.removeprefix("Usage: ").splitlines():
            assert line.endswith(":") or " ".join(line.split()) in page, (words, line)


@pytest.mark.no_vm
def test_the_policy_has_a_man_page(share):
    page = man(share, "5", "mayfly-policy")
    for key in ("version (1, required)", "tools.NAME.accepts (list of strings)",
                "egress[].host (string, required)", "sessions.snapshots.max_size (size)",
                'engines (list of "kvm" or "qemu"', "secrets.NAME.from_env"):
        assert f"  {key}" in page


class Shell:
    """An interactive shell on a terminal, with mayfly's completion loaded."""

    def __init__(self, name, share, mayfly):
        argv, load = {
            "bash": (["bash", "--norc"], f". {share}/bash-completion/completions/mayfly"),
            "zsh": (["zsh", "-f"], f"bindkey -e; fpath+=({share}/zsh/site-functions); "
                                   "autoload compinit; compinit -u -D"),
        }[name]
        self.terminal, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (100, 400))
        env = {"PATH": f"{BUILD}:{os.environ['PATH']}", "TERM": "vt100", "HOME": str(mayfly.cwd),
               "MAYFLY_HOME": str(mayfly.home), "INPUTRC": "/dev/null"}
        self.process = subprocess.Popen(["setsid", "--ctty", *argv], stdin=theirs, stdout=theirs,
                                        stderr=theirs, env=env, cwd=mayfly.cwd)
        os.close(theirs)
        self.enter(f"{load}; show() {{ printf '\\2%s\\3' \"$*\"; }}; PS1='READY''> '; show")

    def enter(self, keys):
        """Types a line that calls `show`, and returns all that appears up to the next prompt."""
        os.write(self.terminal, keys.encode() + b"\n")
        shown = b""
        while not re.search(rb"(?s)\x03.*READY> ", shown):
            assert select.select([self.terminal], [], [], PATIENCE)[0], shown
            shown += os.read(self.terminal, 65536)
        return shown.decode()

    def complete(self, typed):
        """The words on the line after `mayfly TYPED` and a tab."""
        shown = self.enter(f"mayfly {typed}\t\x01show ")
        assert "_mayfly" not in shown and "_arguments" not in shown, shown
        return re.search("\2mayfly (.*)\3", shown)[1]

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.terminal)


@pytest.fixture(params=["bash", "zsh"])
def shell(request, share, fresh_mayfly):
    started = Shell(request.param, share, fresh_mayfly)
    yield started
    started.close()


@pytest.mark.no_vm
def test_every_command_and_option_completes(shell, texts):
    for words, text in texts.items():
        names = options(text) + [below[-1] for below in texts if below and below[:-1] == words]
        for name in names:
            if sum(other.startswith(name[:-1]) for other in names) == 1:
                line = " ".join((*words, name))
                assert shell.complete(line[:-1]).rstrip("=") == line


@pytest.mark.no_vm
def test_values_complete(shell, fresh_mayfly, tmp_path):
    (tmp_path / "reviews").mkdir()
    (tmp_path / "reviews.txt").touch()
    (tmp_path / "reviews/file").touch()
    (tmp_path / "my policy.json").touch()
    succeeded(fresh_mayfly("image", "import", "team/app:1.2", "reviews"))
    for typed, completed in {
        "run --engine q": "run --engine qemu",
        "serve --engine=k": "serve --engine=kvm",
        "run --image def": "run --image default",
        "run --image=team/app:1": "run --image=team/app:1.2",
        "image remove default te": "image remove default team/app:1.2",
        "image build new --from te": "image build new --from team/app:1.2",
        "call --policy my": "call --policy my policy.json",
        "policy check --json my": "policy check --json my policy.json",
        "cp my": "cp my policy.json",
        "exec -t --tim": "exec -t --timeout",
        "run --changes rev": "run --changes reviews",
        "run -e A=b --env 'C=d e' --in a:b --tim": "run -e A=b --env C=d e --in a:b --timeout",
    }.items():
        assert shell.complete(typed).rstrip("=/") == completed
    # The guest's command has options and files of its own.
    for typed in ["run -- ls --tim", "run ls --tim", "run -- cat my", "run --timeout my",
                  "image build new make --tim", "exec work ls --tim",
                  "key list --ima", "nonsense --js"]:
        assert shell.complete(typed) == typed
