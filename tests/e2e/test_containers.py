"""Debian's container engines and their tools work in a sandbox, with no options."""

import subprocess
from pathlib import Path

import pytest
from e2b_api import plant
from harness import ROOT
from trees import write_files
from upstreams import Files, Server

pytestmark = [pytest.mark.long, pytest.mark.once]

# dockerd can start containerd itself, but waits only 15 s, which a busy emulator may exceed.
START = {
    "docker": """start() {
            $1 >/tmp/$1.log 2>&1 &
            until $2 version >/dev/null 2>&1; do
                kill -0 $! || { cat /tmp/$1.log >&2; exit 1; }; sleep 1
            done
        }
        start containerd ctr; start dockerd docker""",
    "podman": "",
}
# No registry is involved: the base image is Debian's static busybox.
CONTEXT = {"Dockerfile": """FROM scratch
COPY busybox /bin/
RUN ["/bin/busybox", "sh", "-c", "busybox --install -s /bin; mkdir /www; echo built >/www/page"]
"""}
BUILD_IMAGE = "cp /bin/busybox .; >&2 $engine build -q -t local"
RETRY = "for try in $(seq 60); do wget -qO- $0 && exit; sleep 1; done; exit 1"


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("containers")
    subprocess.run([ROOT / "images/recipe", "build", Path(__file__).with_name("containers"),
                    folder], check=True)
    return folder / "containers"


@pytest.fixture
def sandbox(mayfly, built, tmp_path):
    """Runs a script in the containers image, and returns the words that it prints."""
    plant(mayfly, "containers", built)
    write_files(tmp_path / "context", CONTEXT)

    def run(script, *options):
        return mayfly.output(f"set -e\n{script}", "--image", "containers", "--memory", "1G",
                             "--timeout", "30m", "--in", "context:/task", *options,
                             timeout=1900).split()
    return run


@pytest.mark.parametrize("engine", START)
def test_containers_are_built_and_reach_each_other_and_granted_hosts(sandbox, engine):
    with Server(Files, files={"/page": b"granted\n"}) as server:
        url = f"http://files.test:{server.port}/page"
        seen = sandbox(f"""engine={engine}
            {START[engine]}
            {BUILD_IMAGE} .
            $engine run --rm --memory 64m --cpus 0.5 local sh -c \
                'grep -o "^overlay / " /proc/mounts; cat /sys/fs/cgroup/memory.max'
            $engine run --rm local sh -c 'wget -Y off -qO- {url}; ! nslookup other.test >&2'
            $engine network create own >&2
            $engine run -d --name web --network own -p 8080:80 local httpd -f -h /www >&2
            $engine run --rm --network own local sh -c \
                'unset http_proxy; (sh -c "$0" http://web/page) && wget -qO- {url}' '{RETRY}'
            curl -sS http://127.0.0.1:8080/page
            """, "--allow", f"files.test:{server.port}=127.0.0.1")
    assert seen == ["overlay", "/", str(64 << 20), "granted", "built", "granted", "built"]


def test_podman_without_root(sandbox):
    # A build, unlike a run, gives slirp4netns only 1 s to start, which a busy emulator may exceed.
    with Server(Files, files={"/page": b"granted\n"}) as server:
        seen = sandbox(f"""engine=podman
            {BUILD_IMAGE} --network host .
            podman run --rm local sh -c \
                'cat /www/page; wget -Y off -qO- http://files.test:{server.port}/page'
            """, "--user", "user", "--allow", f"files.test:{server.port}=127.0.0.1")
    assert seen == ["built", "granted"]


def test_debians_tools_find_their_modules(sandbox):
    script = """modprobe br_netfilter; cat /proc/sys/net/bridge/bridge-nf-call-iptables
        modprobe overlay
        for file in $(cut -d: -f1 /lib/modules/*/modules.dep); do
            modprobe "$(basename "$file" .ko.xz)"
        done
        ip netns add far; ip link add near type veth peer far netns far
        ip address add 198.19.0.1/30 dev near; ip link set near up
        ip -n far address add 198.19.0.2/30 dev far; ip -n far link set far up
        tc qdisc add dev near root netem delay 1ms
        busybox ping -c1 198.19.0.2 >&2 && echo answered
        iptables -A OUTPUT -o near -m conntrack --ctstate NEW -j REJECT
        busybox ping -c1 198.19.0.2 >&2 || echo rejected
        nft list tables
        mkdir lower upper work merged; echo fused >lower/file
        fuse-overlayfs -o lowerdir=lower,upperdir=upper,workdir=work merged; cat merged/file
        truncate -s 4M disk; busybox mkdosfs disk; mount -o loop disk /mnt
        grep -o vfat /proc/mounts"""
    assert sandbox(script) == "1 answered rejected table ip filter fused vfat".split()
