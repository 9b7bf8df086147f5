"""A warmed interpreter has run cells before its template was saved. No session may see that."""

import pytest
from cells import Notebook
from e2b_api import Box, plant
from server import Server

pytestmark = [pytest.mark.long, pytest.mark.kvm]


def test_a_warmed_ipython_is_as_new_and_its_clones_differ(fresh_mayfly):
    plant(fresh_mayfly, "warm", warm_imports="json")
    draws = set()
    with Server(fresh_mayfly, {"images": ["warm"], "sessions": {}}, "--pool", 0) as server:
        for _ in range(2):
            with Box(server, templateID="warm") as box:
                cell = Notebook(box)
                first = cell("len(In), Out, _, 'x' in dir()")
                assert (first.text, first.stdout) == ("(2, {}, '', False)", "")
                assert first.events[0]["execution_count"] == 1 and box.audited("command") == []
                assert "Cell In [2]" in cell("1 / 0").error["traceback"]
                draws.update(cell("import random, ssl, tempfile\n"
                                  "print(random.random(), ssl.RAND_bytes(8).hex(),\n"
                                  "      tempfile.mktemp())"
                                  ).stdout.split())
    assert len(draws) == 6
