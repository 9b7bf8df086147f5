import re

import pytest

pytest.register_assert_rewrite("harness", "server", "e2b_api", "network", "nomad", "cluster")

import network  # noqa: E402


def pytest_sessionstart():
    network.assert_closed()


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    """The logs go with the namespaces, so a failure shows their ends."""
    report = (yield).get_result()
    if not report.failed:
        return
    logs = [*network.WORK.glob("*.log"), *network.WORK.glob("*/alloc/*/alloc/logs/*")]
    for log in logs:
        lines = log.read_text(errors="replace").splitlines() if log.is_file() else []
        lines = [line[:400] for line in lines if not re.search(r"\[(DEBUG|INFO)]", line)]
        if lines:
            report.sections.append((str(log), "\n".join(lines[-6:])))
