"""Usage: check_includes.py FILE...

Fails if a C file includes from a layer that is not below its own. Paths start at the checkout.
"""

import re
import sys
from pathlib import Path

# Each layer, and those directly below it. A file is in the one with the longest matching prefix.
BELOW: dict[str, list[str]] = {
    "tests/": ["tools/", "vmm/verify/", "guest-agent/", "vmm/image/convert/", "vmm/image/fetch/"],
    "tools/": ["vmm/cli/", "vmm/monitor/"],
    "vmm/verify/": ["vmm/cli/", "vmm/egress/proxy/", "vmm/monitor/"],
    "vmm/cli/": ["vmm/server/main.c", "vmm/mcp/", "vmm/supervisor/", "vmm/egress/gateway/",
                 "vmm/review/"],
    "vmm/server/main.c": ["vmm/server/api/native/", "vmm/server/api/e2b/"],
    "vmm/server/api/native/": ["vmm/server/", "vmm/mcp/"],
    "vmm/server/api/e2b/": ["vmm/server/"],
    "vmm/review/": ["vmm/sandbox/"],
    "vmm/mcp/": ["vmm/sandbox/"],
    "vmm/server/": ["vmm/image/build/", "vmm/egress/proxy/http.h"],
    "vmm/supervisor/": ["vmm/sandbox/"],
    "vmm/image/build/": ["vmm/sandbox/", "vmm/image/build/file_mode."],
    "vmm/image/build/file_mode.": [],
    "vmm/sandbox/": ["vmm/patch/"],
    "vmm/patch/": ["vmm/copy/"],
    "vmm/copy/": ["vmm/policy/"],
    "vmm/policy/": ["vmm/engine/", "vmm/audit/", "vmm/egress/", "vmm/image/", "vmm/policy/schema/"],
    "vmm/engine/": ["vmm/monitor/control.h", "vmm/protocol/", "vmm/jail/"],
    "vmm/audit/": ["vmm/base/"],
    "vmm/egress/proxy/": ["vmm/egress/proxy/http.h", "vmm/egress/"],
    "vmm/egress/proxy/http.h": ["vmm/base/"],
    "vmm/egress/gateway/": ["vmm/egress/"],
    "vmm/egress/": ["vmm/protocol/", "vmm/jail/"],
    "vmm/image/convert/": ["vmm/image/", "vmm/image/build/file_mode."],
    "vmm/image/fetch/": ["vmm/image/", "vmm/egress/"],
    "vmm/image/": ["vmm/jail/"],
    "vmm/policy/schema/": ["vmm/base/"],
    "vmm/monitor/": ["vmm/monitor/control.h", "virtio/", "vmm/jail/"],
    "vmm/monitor/control.h": ["vmm/base/"],
    "virtio/": ["vmm/base/"],
    "guest-agent/": ["vmm/protocol/"],
    "vmm/protocol/": ["vmm/protocol/protocol.h", "vmm/base/"],
    "vmm/protocol/protocol.h": [],
    "vmm/jail/": ["vmm/base/"],
    "vmm/base/": [],
}
# A seccomp filter is compiled by itself, and belongs to the program that it confines.
FILTERS = {"convert": "vmm/image/", "monitor": "vmm/monitor/"}


def layer_of(path: str) -> str | None:
    for name, layer in FILTERS.items():
        if path.startswith("vmm/jail/filters/") and Path(path).name.startswith(name):
            return layer
    matching = [layer for layer in BELOW if path.startswith(layer)]
    return max(matching, key=len) if matching else None


def reach(layer: str) -> set[str]:
    """The layer and all below it. A cycle in the table ends in a RecursionError."""
    return {layer}.union(*map(reach, BELOW[layer]))


def faults_in(path: str) -> list[str]:
    layer = layer_of(path)
    if layer is None:
        return [f"{path}: it is in no layer: add its folder to tools/check_includes.py"]
    allowed = reach(layer)
    return [f"{path}:{number}: {found[1]} is not in a layer below {layer}"
            for number, line in enumerate(Path(path).read_text().splitlines(), 1)
            if (found := re.match(r'\s*#\s*include\s*"(.*)"', line))
            and (".." in found[1] or layer_of(found[1]) not in allowed)]


if __name__ == "__main__":
    sys.exit("\n".join(fault for path in sys.argv[1:] for fault in faults_in(path)) or 0)
