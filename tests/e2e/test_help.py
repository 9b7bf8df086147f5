"""--help, --version, and what a mistyped word gets."""

import json
import re

import pytest
from harness import ROOT, assert_refused
from policies import ENGINES

pytestmark = pytest.mark.no_vm


@pytest.mark.parametrize("word", ["--version", "-V", "version"])
def test_version(mayfly, word):
    version = re.search(r'"(.*)"', (ROOT / "vmm/base/version.h").read_text())[1]
    done = mayfly(word)
    assert (done.returncode, done.stdout) == (0, f"mayfly {version}\n")


@pytest.mark.parametrize("topic", ["", "run", "serve", "key", "key create", "image build"])
def test_help_is_also_a_command(mayfly, topic):
    done = mayfly("help", *topic.split())
    assert done.returncode == 0 and done.stdout.startswith(f"Usage: mayfly {topic}")
    assert done.stdout == mayfly(*topic.split(), "-h").stdout


@pytest.mark.parametrize("line, said", [
    ("rnu true", "unknown command 'rnu': did you mean 'run'?"),
    ("images", "did you mean 'image'?"),
    ("DOCTOR", "did you mean 'doctor'?"),
    ("approve", "did you mean 'approvals'?"),
    ("doc", "did you mean 'doctor'?"),
    ("help serv", "did you mean 'serve'?"),
    ("--verison", "unknown option --verison: did you mean --version?"),
    ("--json run", "a command must come before --json"),
    ("frobnicate", "unknown command 'frobnicate': 'mayfly --help' lists them"),
    ("x", "'mayfly --help' lists them"),
    ("audit verfy", "unknown action 'verfy': did you mean 'verify'?"),
    ("key destroy", "'mayfly key --help' lists them"),
    ("image biuld", "did you mean 'build'?"),
    ("image improt", "did you mean 'import'?"),
    ("run --timout 5 true", "unknown option --timout: did you mean --timeout?"),
    ("run --mem=1G true", "unknown option --mem: did you mean --memory?"),
    ("run -image x true", "did you mean --image?"),
    ("run --cpu 2 true", "did you mean --cpus?"),
    ("run -z true", "unknown option -z: 'mayfly run --help' lists them"),
    ("mcp --jsn", "'mayfly mcp --help' lists them"),
    ("image build a --form b", "did you mean --from?"),
    ("image pull a --plain-htp", "did you mean --plain-http?"),
    ("image list -zq", "unknown option -z: 'mayfly image list --help' lists them"),
    ("audit show --snice=2h", "unknown option --snice: did you mean --since?"),
    ("audit show --since", "--since needs a value"),
    ("key list --json=yes", "--json takes no value"),
    ("audit show --si nonsense", "'nonsense' is not a time"),
    ("audit show --s 2h", "unknown option --s"),
    ("audit show --since=1h --since 2h", "--since: it is given twice"),
    ("audit show a --json b", "unexpected argument 'b'"),
    ("task forget --key k", "'mayfly task forget' needs the ID of a task"),
    ("image rm -q -- -a", "'-a'"),
    ("run -tne=A true", "'A' is not written as NAME=VALUE"),
    ("run -env A=1 true", "did you mean --env?"),
    ("serve --pool 10001", "--pool: '10001' is not a whole number from 0 to 10000"),
    ("serve --lisen 1", "did you mean --listen?"),
    ("verify --stirct", "did you mean --strict?"),
    ("jwks --json", "'mayfly jwks --help' lists them"),
    ("help run true", "'true' is not an action"),
    ("run --" + "a" * 5000, "unknown option --aaa"),
], ids=lambda text: text[:30])
def test_a_mistyped_word(mayfly, line, said):
    assert_refused(mayfly(*line.split()), said)


def test_a_mistyped_image_is_named_only_without_a_policy(fresh_mayfly, tmp_path):
    (tmp_path / "root").mkdir()
    (tmp_path / "root/file").touch()
    assert fresh_mayfly("image", "import", "payroll", "root").returncode == 0
    assert_refused(fresh_mayfly.run("--image", "payrol", "true"), "(did you mean 'payroll'?)")
    assert_refused(fresh_mayfly.run("--image", "defualt", "true"), "(did you mean 'default'?)")

    policy = {"version": 1, "engines": ENGINES, "images": ["*"], "commands": ["*"]}
    (tmp_path / "policy.json").write_text(json.dumps(policy))
    done = fresh_mayfly.run("--policy", "policy.json", "--image", "payrol", "true")
    assert_refused(done, "no image named 'payrol'")
    assert "payroll" not in done.stderr


def test_a_mistyped_tool_is_still_denied(mayfly):
    policy = ROOT / "tools/examples/invoice/policy.json"
    result = json.loads(mayfly("call", "--policy", policy, "--task", "t", "read_invoice").stdout)
    assert result["status"] == "denied"
    assert result["error"]["message"].endswith("(did you mean 'read-invoice'?)")
