"""A server with several keys, and what it says of their usage."""

import json
import re

from server import Server

MIB = 1 << 20
# Each of the audit log's totals, its metric, and that metric's unit.
TOTALS = {"sandbox_us": ("sandbox_seconds_total", 1e6), "cpu_us": ("cpu_seconds_total", 1e6),
          "memory_byte_seconds": ("memory_byte_seconds_total", 1),
          "egress_sent_bytes": ("egress_sent_bytes_total", 1),
          "egress_received_bytes": ("egress_received_bytes_total", 1),
          "egress_requests": ("egress_requests_total", 1)}


class SharedServer(Server):
    """Has the keys `ann`, `bob` and `admin`, in `keys`. Requests are the admin's by default."""

    def __init__(self, mayfly, *flags, memory="256M", policy=None, **options):
        self.keys = {}
        for name, *more in ("ann",), ("bob",), ("admin", "--admin"):
            done = mayfly("key", "create", name, "--keys", "keys.json", *more)
            assert done.returncode == 0, done.stderr
            self.keys[name] = done.stdout.strip()
        usual = {"commands": ["sh"], "sessions": {"max": 50},
                 "limits": {"memory": memory, "timeout": "10m"}}
        pool = () if "--pool" in flags else ("--pool", 0)
        super().__init__(mayfly, usual | (policy or {}), "--keys", "keys.json", *pool, *flags,
                         key=None, **options)
        self.key = self.keys["admin"]

    def series(self, reader="admin"):
        """Each line of /metrics, as its name without "mayfly_", its labels and its value."""
        page = self.get("/metrics", key=self.keys[reader]).body.decode()
        return [(name, dict(re.findall(r'(\w+)="([^"]*)"', labels)), float(value))
                for name, labels, value in re.findall(r"^mayfly_(\w+)(\S*) (\S+)$", page, re.M)]

    def used(self, key, name, **labels):
        wanted = {"key": key, **labels}.items()
        return sum(value for each, has, value in self.series()
                   if each == f"key_{name}" and wanted <= has.items())

    def counted(self, key):
        """A key's counters, in the names and units of the audit log."""
        values = {name: value for name, labels, value in self.series() if labels.get("key") == key}
        return {total: round(values.get(f"key_{name}", 0) * unit)
                for total, (name, unit) in TOTALS.items()}

    def recorded(self, key):
        """The sum of the totals in a key's results in the audit log."""
        records = map(json.loads, self.audit.read_bytes().split(b"\n")[:-1])
        totals = [each["totals"] for each in records
                  if each["event"] == "result" and each["caller"].get("key") == key]
        return {name: sum(each[name] for each in totals) for name in TOTALS}
