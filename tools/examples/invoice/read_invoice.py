#!/usr/bin/env python3
"""Usage: read_invoice.py [FILE]

Prints a PDF invoice's supplier, date, items and total as JSON. With no FILE, it reads the one PDF
in /task/in. It is meant to run in a guest, since a PDF from outside can attack its parser.

It reads invoices that have text, with the supplier first, a labelled date, and a table of
description, quantity, unit price and amount. It fails rather than print sums that do not add up.
"""

import datetime
import glob
import json
import re
import subprocess
import sys
from decimal import Decimal

MONEY = r"-?\d[\d.,]*[.,]\d\d"
PRICED = rf"[€$£]? ?({MONEY})(?: ?[€$£])?"
ITEM = re.compile(rf"(\S.*?)  +(\d+(?:[.,]\d+)?) +{PRICED} +{PRICED}")
DATE_FORMATS = ["%Y-%m-%d", "%d %B %Y", "%d %b %Y", "%B %d, %Y", "%b %d, %Y", "%d.%m.%Y"]


class Unreadable(Exception):
    pass


def money(text: str) -> Decimal:
    """Both 1,210.00 and 1.210,00."""
    return Decimal(re.sub("[.,]", "", text)) / 100


def text_lines(path: str) -> list[str]:
    with open(path, "rb") as pdf:
        done = subprocess.run(["pdftotext", "-layout", "-", "-"], stdin=pdf, capture_output=True)
    if done.returncode != 0:
        raise Unreadable("it is not a readable PDF")
    lines = [line.strip() for line in done.stdout.decode(errors="replace").splitlines()]
    if not any(lines):
        raise Unreadable("it has no text: a scan needs OCR first (docs/recipes.md)")
    return [line for line in lines if line]


def find_date(lines: list[str]) -> str:
    for text in re.findall(r"(?im)(?:^|  )(?:invoice )?date:? +(\S+(?: \S+)*)", "\n".join(lines)):
        for layout in DATE_FORMATS:
            try:
                return datetime.datetime.strptime(text, layout).date().isoformat()
            except ValueError:
                continue
    raise Unreadable("it has no date")


def find_sum(lines: list[str], label: str) -> Decimal | None:
    for line in lines:
        if found := re.fullmatch(rf"(?i)(?:{label})\b.*? {PRICED}", line):
            return money(found[1])
    return None


def read(path: str) -> dict[str, object]:
    lines = text_lines(path)
    rows = [found for line in lines if (found := ITEM.fullmatch(line))]
    others = [line for line in lines[1:] if not ITEM.fullmatch(line)]
    tax = find_sum(others, "vat|tax") or Decimal(0)
    total = find_sum(others, "total")
    if not rows or total is None:
        raise Unreadable("it has no table of items with a total")
    if sum(money(row[4]) for row in rows) + tax != total:
        raise Unreadable("its items and tax do not add up to its total")
    return {
        "supplier": lines[0].split("  ")[0],
        "date": find_date(lines),
        "items": [
            {
                "description": " ".join(row[1].split()),
                "quantity": float(row[2].replace(",", ".")),
                "unit_price": float(money(row[3])),
                "amount": float(money(row[4])),
            }
            for row in rows
        ],
        "tax": float(tax),
        "total": float(total),
    }


def main() -> None:
    paths = sys.argv[1:] or glob.glob("/task/in/*.[pP][dD][fF]")
    if len(paths) != 1:
        sys.exit(__doc__)
    try:
        print(json.dumps(read(paths[0]), indent=2, ensure_ascii=False))
    except (Unreadable, OSError) as error:
        sys.exit(f"cannot read the invoice {paths[0]}: {error}")


if __name__ == "__main__":
    main()
