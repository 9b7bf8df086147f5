"""Under a policy, a public registry cannot lead a pull to a private address. Run as a program, this
file plays both hosts, in a network namespace that has nothing else."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import oci
import registries
from native_api import write_policy
from registries import scripted

PUBLIC, PRIVATE = "203.0.113.1", "10.1.2.3"


@pytest.mark.no_vm
def test_a_redirect_or_a_token_service_at_a_private_address(fresh_mayfly):
    write_policy(fresh_mayfly, "policy.json", images=["*"], pull=True, commands=["*"])
    routes = "".join(f"busybox ip route add local {host} dev lo; " for host in (PUBLIC, PRIVATE))
    unshare = ["unshare", "-n"] + (["--map-current-user", "--keep-caps"] if os.geteuid() else [])
    env = {"PATH": os.environ["PATH"], "MAYFLY_HOME": str(fresh_mayfly.home),
           "HOME": str(fresh_mayfly.cwd), "SSL_CERT_FILE": "roots.pem", "MAYFLY_ENGINE": "qemu"}
    done = oci.tool(*unshare, "sh", "-ec", f'busybox ip link set lo up; {routes} exec "$@"',
                    "sh", sys.executable, __file__, fresh_mayfly.program, cwd=fresh_mayfly.cwd,
                    env=env)
    outcomes = json.loads(done)
    for message, requests in outcomes["policy"]:
        assert "private address" in message and requests == 0
    assert [requests for _, requests in outcomes["operator"]] == [1, 1]


def main(program):
    keys = {}
    for host in PUBLIC, PRIVATE:
        Path(host).mkdir()
        keys[host] = registries.make_certificate(Path(host), host)
    Path("roots.pem").write_text("".join(pair[0].read_text() for pair in keys.values()))

    def point_inside(request):
        url = f"https://{inside.address}/x"
        if "/redirect/" in request.path:
            request.reply(307, Location=url)
        else:
            request.reply(401, WWW_Authenticate=f'Bearer realm="{url}"')

    def attempt(words, name):
        inside.seen.clear()
        words = [word.format(f"{registry.address}/{name}") for word in words]
        return subprocess.run([program, *words], capture_output=True, text=True).stderr, len(
            inside.seen)

    commands = {"policy": ["run", "--policy", "policy.json", "--image", "{}", "--", "true"],
                "operator": ["image", "pull", "{}"]}
    with scripted(lambda request: request.reply(404), keys[PRIVATE], PRIVATE) as inside, \
            scripted(point_inside, keys[PUBLIC], PUBLIC) as registry:
        print(json.dumps({who: [attempt(words, name) for name in ("redirect", "token")]
                          for who, words in commands.items()}))


if __name__ == "__main__":
    main(sys.argv[1])
