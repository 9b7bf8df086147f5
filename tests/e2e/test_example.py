"""The invoice example behind `make demo`."""

import json
import subprocess
import sys

import pytest
from harness import ROOT

EXAMPLE = ROOT / "tools/examples/invoice"


def read_invoice(mayfly):
    return mayfly.run("--timeout", "4m", "--in", "invoice.pdf", "--in", EXAMPLE / "read_invoice.py",
                      "python3", "read_invoice.py", "invoice.pdf")


@pytest.mark.once
def test_values_are_read_from_the_pdf(mayfly, tmp_path):
    subprocess.run([
        sys.executable, EXAMPLE / "make_invoice.py", tmp_path / "invoice.pdf",
        "--supplier", "Café (Example) & Co", "--date", "2031-12-01",
        "--item", "Beans, 25 kg:3:1200.10", "--item", "Total care plan:0.5:99",
    ], check=True)
    done = read_invoice(mayfly)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "supplier": "Café (Example) & Co",
        "date": "2031-12-01",
        "items": [
            {"description": "Beans, 25 kg", "quantity": 3, "unit_price": 1200.1, "amount": 3600.3},
            {"description": "Total care plan", "quantity": 0.5, "unit_price": 99, "amount": 49.5},
        ],
        "tax": 766.46,
        "total": 4416.26,
    }


@pytest.mark.once
def test_file_that_is_not_a_pdf(mayfly, tmp_path):
    (tmp_path / "invoice.pdf").write_text("Total 5.00")
    done = read_invoice(mayfly)
    assert (done.returncode, done.stdout) == (1, "") and "not a readable PDF" in done.stderr
