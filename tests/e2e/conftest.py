import os
import platform
import signal

import pytest

pytest.register_assert_rewrite("harness", "server", "soak", "soak_restart")

from architecture import ARCHITECTURES  # noqa: E402
from harness import VMLESS, Mayfly  # noqa: E402
from libvirts import ABSENT, EMBEDDED, Libvirtd  # noqa: E402

collect_ignore = [f"test_{arch}.py" for arch in ARCHITECTURES if arch != platform.machine()]

# A shell's background job ignores SIGINT, and so would the programs that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def libvirtd():
    with Libvirtd() as daemon:
        yield daemon


@pytest.fixture(scope="session", autouse=True)
def own_libvirt(request):
    """No test may reach the host's own libvirt, as even `doctor` would."""
    if os.environ.get("MAYFLY_ENGINE") != "libvirt":
        os.environ["MAYFLY_CONNECT"] = ABSENT
    elif os.environ.get("MAYFLY_CONNECT") != EMBEDDED:
        os.environ["MAYFLY_CONNECT"] = request.getfixturevalue("libvirtd").uri


@pytest.fixture(scope="session")
def shared_home(tmp_path_factory):
    """One state folder for the whole run, so that each template is made once."""
    return tmp_path_factory.mktemp("state") / "mayfly"


@pytest.fixture
def mayfly(shared_home, tmp_path):
    """The command, working in tmp_path, with the shared state folder."""
    return Mayfly(shared_home, tmp_path)


@pytest.fixture
def fresh_mayfly(tmp_path_factory, tmp_path):
    """The same, with an empty state folder of its own."""
    return Mayfly(tmp_path_factory.mktemp("state") / "mayfly", tmp_path)


@pytest.fixture
def vmless_mayfly(fresh_mayfly):
    """The same, but its sandboxes are jailed processes, not VMs. Guests see `shared` in its state
    folder as /shared. All of its sandboxes are ended afterwards."""
    mayfly = Mayfly(fresh_mayfly.home, fresh_mayfly.cwd, VMLESS)
    mayfly.home.mkdir(0o700)
    (mayfly.home / "shared").mkdir()
    (mayfly.home / "shared").chmod(0o777)
    yield mayfly
    if left := [path.name for path in mayfly.home.glob("sandboxes/*")]:
        mayfly("kill", *left)
