"""Usage: python3 scenarios.py MODULE

Runs MODULE's function for each name on stdin, and answers as scenarios.mjs does."""

import asyncio
import contextlib
import importlib
import inspect
import json
import os
import socket
import sys
import traceback
from urllib.parse import urlsplit

for name in "E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL":
    assert urlsplit(os.environ[name]).hostname == "127.0.0.1", f"{name} must be loopback"

# Stands in for the wildcard record of the sandboxes' domain.
look_up = socket.getaddrinfo
socket.getaddrinfo = lambda host, *rest, **options: look_up("127.0.0.1", *rest, **options)

scenarios = importlib.import_module(sys.argv[1])
loop = asyncio.new_event_loop()

for line in sys.stdin:
    try:
        with contextlib.redirect_stdout(sys.stderr):
            value = getattr(scenarios, line.strip())()
            if inspect.iscoroutine(value):
                value = loop.run_until_complete(value)
        answer = {"value": value}
    except Exception:
        answer = {"error": traceback.format_exc()}
    print(json.dumps(answer), flush=True)
