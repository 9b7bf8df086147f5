#!/usr/bin/env python3
"""Grades each solution in a VM of its own, through `mayfly serve`, and prints a line of JSON each.

A VM gets one solution and the inputs. The expected answers never leave this process, so a
solution that takes over its VM can neither read them nor mark itself.
"""

import argparse
import base64
import collections
import json
import os
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ATTEMPTS = 3
# mayfly's statuses that are the solution's own doing.
FAILINGS = {"timed_out": "too slow", "out_of_memory": "out of memory", "signaled": "crashed"}


def run(url: str, body: dict[str, Any]) -> Any:
    request = urllib.request.Request(f"{url}/v1/run", json.dumps(body).encode(), {
        "Authorization": f"Bearer {os.environ['MAYFLY_API_KEY'].strip()}",
        "Content-Type": "application/json",
    })
    while True:
        try:
            with urllib.request.urlopen(request) as response:
                return json.load(response)
        except urllib.error.HTTPError as refusal:
            if refusal.code != 429:
                return json.load(refusal)
            time.sleep(int(refusal.headers["Retry-After"]))


def grade(solution: Path, cases: list[dict[str, str]],
          options: argparse.Namespace) -> dict[str, Any]:
    body = {
        "command": ["python3", "solution.py"],
        "files": [{"path": "solution.py",
                   "content_base64": base64.b64encode(solution.read_bytes()).decode()}],
        "stdin": "".join(case["input"] + "\n" for case in cases),
        # CPU time is fair under load. The timeout only catches a solution that sleeps.
        "cpu_time": options.cpu_time,
        "timeout": options.timeout,
        "labels": {"solution": solution.name},
    }
    mark: dict[str, Any] = {"solution": solution.name, "passed": 0, "of": len(cases)}
    for _ in range(ATTEMPTS):
        result = run(options.url, body)
        if result["error"] is None:
            break
    else:
        return mark | {"verdict": "not graded", "why": result["error"]["message"]}

    answers = result["stdout"].splitlines()
    mark["passed"] = sum(given.strip() == case["expected"] for given, case in zip(answers, cases))
    if not result["ok"]:
        return mark | {"verdict": FAILINGS.get(result["status"], "crashed")}
    return mark | {"verdict": "right" if mark["passed"] == len(cases) == len(answers) else "wrong"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with cases.json and solutions/*.py")
    parser.add_argument("--url", default="http://127.0.0.1:8080")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--cpu-time", default="10s")
    parser.add_argument("--timeout", default="5m")
    options = parser.parse_args()
    if "MAYFLY_API_KEY" not in os.environ:
        parser.error("set MAYFLY_API_KEY")

    cases = json.loads((options.folder / "cases.json").read_bytes())
    solutions = sorted((options.folder / "solutions").glob("*.py"))
    verdicts: collections.Counter[str] = collections.Counter()
    with ThreadPoolExecutor(options.jobs) as threads:
        for mark in threads.map(lambda solution: grade(solution, cases, options), solutions):
            print(json.dumps(mark), flush=True)
            verdicts[mark["verdict"]] += 1
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()), file=sys.stderr)
    return int("not graded" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
