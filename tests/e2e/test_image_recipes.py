"""The recipes under images/. The first run of a long test here builds its image."""

import json
import os
import re
import subprocess

import package_indexes as indexes
import pytest

from e2b_api import plant
from harness import BUILD, ROOT, assert_refused
from oci import tool
from trees import write_files
from upstreams import Files, Server

pytestmark = pytest.mark.once

INVOICE = ROOT / "tools/examples/invoice"
RECIPES = sorted(path.parent.name for path in ROOT.glob("images/*/packages"))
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

# Matplotlib warns of each character that no font has, and the test expects no warning.
MODEL = """
import matplotlib.pyplot as plt, pandas, seaborn
from sklearn.linear_model import LinearRegression
pandas.DataFrame({"x": [1, 2, 3], "y": [3, 5, 7]}).to_parquet("/tmp/points.parquet")
points = pandas.read_parquet("/tmp/points.parquet")
seaborn.scatterplot(points, x="x", y="y").set_title("销售 売り上げ 판매")
plt.savefig("/tmp/chart.png")
print(LinearRegression().fit(points[["x"]], points.y).coef_.round(6))
"""

CODING = r"""set -e; cd /tmp
echo 'int main(void) { return 1; }' >a.c
printf '%s\n' '--- a.c' '+++ a.c' '@@ -1 +1 @@' "-$(cat a.c)" '+int main(void) { return 0; }' |
    patch -s
make -s a; ./a; rg -l 'return 0' *; fd -e c
echo '{"scripts": {"test": "node -p 6*7"}}' | jq . >package.json; npm test --silent
ssh -G example.org | grep '^port '"""

BROWSING = """
from playwright.sync_api import sync_playwright
with sync_playwright() as playwright:
    browser = playwright.chromium.launch(timeout=0, args=["--ipc-connection-timeout=1200"])
    page = browser.new_page()
    page.set_default_timeout(0)
    page.set_content("<button onclick='this.innerText = 6 * 7'>Ask</button>")
    page.click("button")
    page.screenshot(path="/tmp/page.png")
    print(page.inner_text("button"))
"""


def plant_recipe(mayfly, name):
    tool(ROOT / "images/recipe", "build", name, mayfly.cwd)
    plant(mayfly, name, mayfly.cwd / name)
    return "--image", name, "--user", "user", *ROOMY


def import_recipe(mayfly, *args):
    tool(ROOT / "images/recipe", "import", *args,
         env={**os.environ, "MAYFLY_HOME": str(mayfly.home)})


@pytest.mark.long
def test_a_recipe_goes_into_the_store(fresh_mayfly):
    import_recipe(fresh_mayfly, "default", "copy")
    script = "pwd; echo $LANG $PATH; id user; cksum /usr/bin/git; stat -c %a /usr/bin/sudo /tmp"
    assert fresh_mayfly.output(script, "--image", "copy") == fresh_mayfly.output(script)


@pytest.mark.no_vm
def test_every_file_of_the_default_image_reads():
    """A packer can write short LZ4 blocks that nothing can read, as libsquashfs's does."""
    subprocess.run(["sqfs2tar", BUILD / "lib/mayfly/default.sqfs"], stdout=subprocess.DEVNULL,
                   check=True)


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


@pytest.mark.long
def test_parquet_is_modelled_and_charted_with_cjk_text(fresh_mayfly):
    done = fresh_mayfly.run(*plant_recipe(fresh_mayfly, "data"), "--", "python3", "-c", MODEL,
                            timeout=2000)
    assert (done.stdout, done.stderr) == ("[2.]\n", "")


@pytest.mark.long
def test_code_is_patched_built_searched_and_tested(fresh_mayfly):
    seen = fresh_mayfly.output(CODING, *plant_recipe(fresh_mayfly, "coding"), timeout=2000)
    assert seen.splitlines() == ["a.c", "a.c", "42", "port 22"]


@pytest.mark.long
def test_playwright_finds_its_browser(fresh_mayfly, tmp_path):
    done = fresh_mayfly.run(*plant_recipe(fresh_mayfly, "browser"), "--memory", "2G", "--out",
                            "/tmp/page.png", "--", "python3", "-c", BROWSING, timeout=2000)
    assert done.stdout == "42\n", done.stderr
    assert (tmp_path / "page.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.no_vm
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_manual_lists_what_an_image_holds(recipe):
    files = [ROOT / "images" / recipe / name for name in ("packages", "requirements")]
    held = re.findall(r"(?m)^[a-z][\w.+-]*", "".join(f.read_text() for f in files if f.exists()))
    page = (ROOT / "docs/recipes.md").read_text()
    [row] = re.findall(rf"(?m)^\| `{recipe}` \|.*\| (.*) \|$", page)
    assert sorted(re.findall(r"[\w.+-]+", row.replace("From PyPI:", "").replace(". ", " "))) == \
        sorted(held)


@pytest.mark.no_vm
def test_an_unknown_recipe_is_refused_with_the_known_ones(fresh_mayfly):
    assert_refused(fresh_mayfly("image", "build", "codng"), "codng",
                   *(name for name in RECIPES if name != "default"))


@pytest.mark.long
def test_a_recipe_builds_in_microvms(fresh_mayfly, tmp_path):
    """Its files are as an editor on Windows saves them."""
    recipe = {"packages": "# Greetings\nhello\n", "requirements": "hello==1\n",
              "customize": 'echo customized >"$1/opt/last"\n', "warm-imports": "json\ncsv\n"}
    write_files(tmp_path / "mine", {name: "\ufeff" + text.replace("\n", "\r\n")
                                    for name, text in recipe.items()})
    files = {**indexes.apt_index(tmp_path), **indexes.python_index()}
    for arch in "all", "amd64", "arm64":
        files[f"/dists/bookworm/main/binary-{arch}/Packages"] = files["/./Packages"]
    with Server(Files, files=files) as server:
        url = f"http://localhost.test:{server.port}"
        done = fresh_mayfly(
            "image", "build", "mine", "--recipe", "./mine", "--json",
            "--allow", f"localhost.test:{server.port}=127.0.0.1",
            "--build-arg", f"DEBIAN_MIRROR=[trusted=yes] {url}",
            "--build-arg", f"PIP_INDEX_URL={url}/simple",
            "--build-arg", "PIP_TRUSTED_HOST=localhost.test", timeout=2000)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["built"]["warm_imports"] == "json,csv"
    script = "cat /opt/hello /opt/last; python -m hello; ls /mnt; grep -rl localhost.test /etc; pwd"
    assert fresh_mayfly.output(script, "--image", "mine").split() == [
        "installed", "customized", "installed", "/task"]
