"""An image's own settings, through E2B's SDK. The scenarios are in tests/clients/e2b_images.mjs."""

import pytest

import oci
from e2b_api import plant
from server import Server
from test_e2b_sdk import client


@pytest.mark.once
@pytest.mark.parametrize("scenario", ["path_and_workdir", "no_bash"])
def test_scenario(fresh_mayfly, scenario):
    if scenario == "no_bash":
        oci.stored(fresh_mayfly, "import", "busybox", "-", input=oci.tar(*oci.busybox()))
    else:
        plant(fresh_mayfly, "venv", env=["PATH=/opt/venv/bin:/usr/bin:/bin"], workdir="/srv/app")
    policy = {"images": ["venv", "busybox"], "sessions": {}}
    with Server(fresh_mayfly, policy, "--pool", 0) as server, client(server, "e2b_images") as run:
        run(scenario)
