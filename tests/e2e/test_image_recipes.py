"""The recipes under images/. The first run of a long test here builds its image."""

import json
import os
import subprocess

import pytest

from harness import ROOT
from oci import tool

pytestmark = pytest.mark.once

INVOICE = ROOT / "tools/examples/invoice"
ROOMY = ("--memory", "1G", "--timeout", "30m")

SCAN = """
from PIL import Image, ImageChops, ImageFilter
page = Image.open("page.pgm").rotate(0.7, Image.BICUBIC, fillcolor=255)
grain = Image.effect_noise(page.size, 8)
ImageChops.add(page.filter(ImageFilter.GaussianBlur(0.6)), grain, offset=-135).save(
    "scan.pdf", resolution=200, quality=60)
"""

ANALYSIS = """
import matplotlib.pyplot as plt, pandas
pandas.read_csv("sales.csv").to_excel("sales.xlsx")
totals = pandas.read_excel("sales.xlsx").groupby("region").amount.sum()
totals.plot.bar()
plt.savefig("/tmp/chart.png")
print(totals.to_json())
"""


def import_recipe(mayfly, *args):
    tool(ROOT / "images/recipe", "import", *args,
         env={**os.environ, "MAYFLY_HOME": str(mayfly.home)})


@pytest.mark.long
def test_a_recipe_goes_into_the_store(fresh_mayfly):
    import_recipe(fresh_mayfly, "default", "copy")
    script = "pwd; echo $LANG $PATH; id user; cksum /usr/bin/git; stat -c %a /usr/bin/sudo /tmp"
    assert fresh_mayfly.output(script, "--image", "copy") == fresh_mayfly.output(script)


@pytest.mark.no_vm
@pytest.mark.parametrize("args, cause", [(["import", "absent"], "not a recipe"), ([], "usage")])
def test_bad_usage(args, cause):
    done = subprocess.run([ROOT / "images/recipe", *args], capture_output=True, text=True)
    assert done.returncode == 1 and cause in done.stderr


@pytest.mark.long
def test_a_scanned_invoice_reads(fresh_mayfly, tmp_path):
    import_recipe(fresh_mayfly, "documents")
    tool(INVOICE / "make_invoice.py", tmp_path / "invoice.pdf")
    options = ("--image", "documents", "--in", INVOICE / "read_invoice.py", *ROOMY)
    typed = fresh_mayfly.output(
        f"pdftoppm -gray -r 200 -singlefile invoice.pdf page && python3 -c '{SCAN}' &&"
        'test -z "$(pdftotext scan.pdf - | tr -d "[:space:]")" &&'
        'python3 read_invoice.py invoice.pdf',
        "--in", "invoice.pdf", "--out", "scan.pdf", *options, timeout=2000)
    scanned = fresh_mayfly.output(
        "ocrmypdf -q --deskew --tesseract-pagesegmode 6 scan.pdf text.pdf &&"
        "python3 read_invoice.py text.pdf", "--in", "scan.pdf", *options, timeout=2000)
    assert json.loads(scanned) == json.loads(typed) and json.loads(scanned)["total"] == 1210


@pytest.mark.long
def test_a_table_is_summed_and_charted(fresh_mayfly, tmp_path):
    import_recipe(fresh_mayfly, "data")
    (tmp_path / "sales.csv").write_text("region,amount\nnorth,1\nsouth,20\nnorth,300\n")
    done = fresh_mayfly.run("--image", "data", "--user", "user", "--in", "sales.csv", "--out",
                            "/tmp/chart.png", *ROOMY, "--", "python3", "-c", ANALYSIS, timeout=2000)
    assert (done.stdout, done.stderr) == ('{"north":301,"south":20}\n', "")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
