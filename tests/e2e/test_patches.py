"""run --patch and mayfly diff. Real git judges each patch."""

import base64
import hashlib
import json
import os
import pty
import random
import shutil
import struct
import subprocess

import pytest
from harness import assert_refused
from policies import ENGINES
from test_sandboxes import Sandbox, succeeded
from trees import read_files, skipped, write_files

no_vm = pytest.mark.no_vm


def git(folder, *args, **options):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull}
    done = subprocess.run(["git", "-c", "user.name=A", "-c", "user.email=a@example.com", *args],
                          cwd=folder, env=env, capture_output=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def commit(folder, files, *init):
    write_files(folder, files)
    git(folder, "init", "-q", *init)
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "First", "--allow-empty")


def blobs(root):
    """What Git sees of a folder: each file's content and executable bit, and each link's target."""
    found = {}
    for folder, folders, files in os.walk(root):
        for name in {*folders, *files} - {".git"}:
            path = os.path.join(folder, name)
            if os.path.islink(path):
                found[os.path.relpath(path, root)] = os.readlink(path)
            elif os.path.isfile(path):
                with open(path, "rb") as file:
                    found[os.path.relpath(path, root)] = file.read(), os.stat(path).st_mode & 0o100
        folders[:] = [name for name in folders if name != ".git"]
    return found


def patch_of(mayfly, script, *args, folder="repo"):
    """Runs a script in a copy of `folder`. Returns the patch, and what it skipped."""
    root = f"/task/{os.path.basename(folder)}"
    result = mayfly.result(f"set -e; {script}", "--in", folder, "-w", root, "--patch", "p", *args)
    assert result["ok"], result
    for each in result["skipped"]:
        exact = os.fsdecode(base64.b64decode(each.get("path_base64", "")))
        each["path"] = (exact or each["path"]).removeprefix(f"{root}/")
    return (mayfly.cwd / "p").read_bytes(), skipped(result)


def paths_in(patch):
    return [line.split(" b/")[-1] for line in patch.decode().splitlines()
            if line.startswith("diff --git ")]


def diff(box, path="", *args):
    return succeeded(box.mayfly("diff", *args, box.id + path, text=False))


NAMES = ["a", "b", "ab", "a.o", "b.o", "a.c", "build", "x y", " lead", "trail ", "x b", "-", "#h",
         "!n", "tab\t", "new\nline", "cr\r", 'q"', "back\\slash", "é€", os.fsdecode(b"\xe9"),
         "[a]", "*", "A", "a 2020-01-01 00:00:00", "n" * 255]
GLOBS = ["*", "**", "?", "a*", "*b", "*.o", "*.[oc]", "[a-b]", "[!a]", "[^a]*", "[[:upper:]]",
         "a", "b", "build", "\\#h", "#h", "\\!n", "\\*", "\\[a]", "[a", "x y", "trail\\ ", "a?c",
         "*a*", "back\\\\slash", "a\\", "[[:nope:]]", "[a-]", "[]a]"]
LINES = [b"", b"a", b"b", b"c", b"}", b"a\r", b"\r", b"-- a/x", b"++ b/x", b"diff --git a/x b/x",
         b" ", b"\\ No newline at end of file", b"@@ -1 +1 @@", b"\xff\xfe", b"GIT binary patch"]


class Chance(random.Random):
    """Makes trees, as {name: content or link's target or tree}, and changes them."""

    def lines(self, count):
        return [self.choice(LINES) if self.random() < 0.7 else b"%d" % self.randrange(99)
                for _ in range(count)]

    def content(self):
        if self.random() < 0.15:
            return b"\0" + self.randbytes(self.choice([0, 20, 45, 3000, 70000]))
        lines = self.lines(self.choice([0, 1, 2, 9, 60, 300]))
        return b"\n".join(lines) + self.choice([b"", b"\n"])

    def edit(self, content):
        lines = content.split(b"\n")
        for _ in range(self.choice([1, 2, 8])):
            at = self.randrange(len(lines) + 1)
            lines[at:at + self.randrange(4)] = self.lines(self.randrange(4))
        return b"\n".join(lines)

    def rules(self):
        def rule():
            parts = self.choices(GLOBS + ["**"] * 3, k=self.choice([1, 1, 1, 2, 2, 3]))
            return (self.choice(["", "", "!"]) + self.choice(["", "", "/"]) + "/".join(parts)
                    + self.choice(["", "", "", "/", "  "]))
        text = self.choice(["\n", "\r\n"]).join(rule() for _ in range(self.randrange(1, 6)))
        return (self.choice(["", "", "\ufeff"]) + text).encode()

    def entry(self, depth):
        kind = self.random()
        if kind < 0.3 and depth < 3:
            return self.tree(depth + 1)
        return self.choice(NAMES) if kind > 0.9 else self.content()

    def tree(self, depth, size=5):
        tree = {self.choice(NAMES[:self.choice([7, len(NAMES)])]): self.entry(depth)
                for _ in range(self.randint(1, size))}
        return {**tree, ".gitignore": self.rules()} if self.random() < 0.3 else tree

    def change(self, tree, depth):
        changed = self.tree(depth, 3)
        for name, old in tree.items():
            luck = self.random()
            if name == ".gitignore":
                changed.update({name: old} if luck < 0.7 else {})
            elif luck < 0.1:
                changed[name] = self.entry(depth)
            elif isinstance(old, dict) and luck < 0.9:
                changed[name] = self.change(old, depth + 1)
            elif luck < 0.85:
                changed[name] = self.edit(old) if isinstance(old, bytes) and luck < 0.6 else old
        return changed

    def write(self, tree, folder):
        folder.mkdir()
        for name, entry in tree.items():
            if isinstance(entry, dict):
                self.write(entry, folder / name)
            elif isinstance(entry, str):
                (folder / name).symlink_to(entry)
            else:
                (folder / name).write_bytes(entry)
                (folder / name).chmod(0o755 if self.random() < 0.15 else 0o644)


def listed(folder, *args):
    return set(map(os.fsdecode, git(folder, "ls-files", "-z", *args).split(b"\0")[:-1]))


def visible(folder, repo):
    """What `repo` would not ignore, of the files in `folder` that it does not track."""
    return set(map(os.fsdecode, git(
        folder, f"--git-dir={repo}/.git", "ls-files", "-z", "--others", "--killed",
        "--exclude-standard").split(b"\0")[:-1]))


@no_vm
@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.long)
                                               for seed in range(6, 100))])
def test_random_changes_apply_and_are_those_that_git_sees(vmless_mayfly, tmp_path, seed):
    chance, repo, after = Chance(seed), tmp_path / "repo", vmless_mayfly.home / "shared/after"
    trees = {f"t{number}": chance.tree(0, 9) for number in range(12)}
    chance.write(trees, repo)
    chance.write({name: chance.change(tree, 0) for name, tree in trees.items()}, after)
    git(repo, "init", "-q", f"--object-format={'sha256' if seed % 6 == 5 else 'sha1'}")
    (repo / ".git/info/exclude").write_bytes(b"*.o\n!b.o\n" + chance.rules() + b"\n!/t*\n")
    git(repo, "add", "-A")
    before = blobs(repo)
    forced = "\0".join(path for path in sorted(before) if chance.random() < 0.2)
    git(repo, "update-index", "--add", "-z", "--stdin", input=os.fsencode(forced))
    git(repo, "update-index", f"--index-version={2 + seed % 3}", *["--split-index"] * (seed % 2))
    tracked = listed(repo)
    wanted = tracked | visible(after, repo)

    patch, left_out = patch_of(vmless_mayfly, "rm -rf t*; cp -RP /shared/after/. .")
    git(repo, "apply", "--whitespace=nowarn", input=patch)

    # A path is left out only where an ignored file, or a folder that holds one, is in its way.
    untracked = set(before) - tracked
    for path, reason in left_out.items():
        assert reason == "cannot_apply"
        assert any(f"{path}/".startswith(f"{other}/") or other.startswith(f"{path}/")
                   for other in untracked)
    now, applied = blobs(after), blobs(repo)
    # A new file must be visible under the rules that the host ends up with, too.
    rules = {path for path in {*now, *applied} if os.path.basename(path) == ".gitignore"}
    for path in rules & set(now):
        (after / path).unlink()
    for path in rules & set(applied):
        if (after / path).parent.is_dir() and (after / path).resolve() == after / path:
            shutil.copy(repo / path, after / path)
    carried = {path for path in rules if applied.get(path) == now.get(path)}
    wanted &= tracked | visible(after, repo) | carried
    expected = {path: before[path] for path in untracked}
    expected.update({path: now[path] for path in wanted - set(left_out) if path in now})
    assert blobs(repo) == expected
    assert expected != before


@no_vm
def test_no_shorter_list_of_lines_would_do(vmless_mayfly, tmp_path):
    chance, after = Chance(1), vmless_mayfly.home / "shared/after"
    old = {str(size): b"\n".join(chance.lines(size)) for size in range(200)}
    chance.write(old, tmp_path / "repo")
    chance.write({name: chance.edit(text) if int(name) % 2 else b"\n".join(chance.lines(70))
                  for name, text in old.items()}, after)
    commit(tmp_path / "repo", {})
    patch, _ = patch_of(vmless_mayfly, "cp /shared/after/* .")
    ours = git(tmp_path / "repo", "apply", "--numstat", "--apply", input=patch)
    theirs = git(tmp_path / "repo", "diff", "--minimal", "--numstat")
    assert len(ours.splitlines()) > 190
    for mine, gits in zip(ours.splitlines(), theirs.splitlines(), strict=True):
        assert mine.split()[2] == gits.split()[2] and int(mine.split()[0]) <= int(gits.split()[0])


@no_vm
def test_it_is_the_patch_that_git_writes(vmless_mayfly, tmp_path):
    repo = tmp_path / "repo"
    commit(repo, {"numbers": "".join(f"{n}\n" for n in range(1, 60)), "gone": "x", "void": "",
                  "tool": "x\n", "crlf": "1\r\n2\r\n", "type": "x\n", "with space": "1\n"})
    script = ("sed -i -e 1d -e s/^8$/eight/ -e 16d -e 40a+ numbers; printf 60 >>numbers; "
              "rm gone void; chmod +x tool; sed -i s/2/3/ crlf; ln -sf tool type; : >blank; "
              "echo 2 >'with space'; echo 1 >'é\"'")
    patch, left_out = patch_of(vmless_mayfly, script)
    subprocess.run(["sh", "-ec", script], cwd=repo, check=True)
    git(repo, "add", "-A")
    assert patch == git(repo, "diff", "--cached", "--binary", "--full-index", "--no-renames")
    assert not left_out
    git(repo, "apply", "-R", "--index", input=patch)
    assert git(repo, "status", "--porcelain") == b""


@no_vm
@pytest.mark.parametrize("where", ["repo", "repo/lib/one"])
def test_a_subfolder_has_its_repositorys_rules_and_paths(vmless_mayfly, tmp_path, where):
    write_files(tmp_path, {"repo/lib/one/kept.log": "1\n", "repo/lib/one/stray.log": "1\n"})
    commit(tmp_path / "repo",
           {".gitignore": "*.log\n/lib/one/out\n", "lib/.gitignore": "!good.log\n"})
    git(tmp_path / "repo", "add", "-f", "lib/one/kept.log")
    patch, _ = patch_of(vmless_mayfly, "echo 2 | tee kept.log stray.log good.log new.log out",
                        folder="repo/lib/one")
    git(tmp_path / where, "apply", input=patch)
    assert read_files(tmp_path / "repo/lib/one") == {
        "kept.log": "2\n", "good.log": "2\n", "stray.log": "1\n"}


@no_vm
def test_other_repositories_have_their_own_rules(vmless_mayfly, tmp_path):
    commit(tmp_path / "main", {".gitignore": "*.log\n*.gen\n"})
    git(tmp_path / "main", "worktree", "add", "-q", "../repo")
    (tmp_path / "main/.git/info/exclude").write_text("private\n")
    write_files(tmp_path, {"repo/a.gen": "1\n"})
    git(tmp_path / "repo", "add", "-f", "a.gen")
    commit(tmp_path / "repo/inner", {".gitignore": "*.tmp\n"})
    patch, _ = patch_of(vmless_mayfly, "echo 2 | tee a.gen a.log private inner/a.log inner/a.tmp",
                        "--exclude", "/.git")
    assert paths_in(patch) == ["a.gen", "inner/a.log"]

    commit(tmp_path / "home", {".gitignore": "*\n", "project/a": "1\n"})
    patch, _ = patch_of(vmless_mayfly, "echo 2 | tee a b", folder="home/project")
    git(tmp_path / "home/project", "apply", input=patch)
    assert read_files(tmp_path / "home/project") == {"a": "2\n", "b": "2\n"}


@no_vm
def test_what_is_ignored_or_excluded_is_not_even_sent(vmless_mayfly, tmp_path):
    write_files(tmp_path / "repo", {".gitignore": "cache/\n", "data/x": "1\n"})
    patch, left_out = patch_of(vmless_mayfly, "mkdir cache data; truncate -s 2G cache/x data/x; "
                               "mkfifo cache/pipe; touch new", "--exclude", "data")
    assert (paths_in(patch), left_out) == (["new"], {})


@no_vm
def test_links_that_lead_out_are_left_out(vmless_mayfly, tmp_path):
    repo = tmp_path / "repo"
    commit(repo, {"file": "x\n", "replaced": "x\n", "deep/er/file": "x\n", "hidden": ""})
    for name, target in {"etc": "/etc", "here": ".", "trap": "later/..", "old": "file"}.items():
        (repo / name).symlink_to(target)
    before = blobs(repo)
    refused = {"absolute": "/etc/passwd", "up": "../x", "deep/up": "../..", "through": "etc/passwd",
               "chain": "up", "dots": "here/..", "later": ".", "config": ".git/config",
               "replaced": "/etc", "old": "/etc", "unknown": "hidden/x"}
    allowed = {"deep/er/top": "../../file", "dangling": "nowhere", "via": "here/file"}
    script = "; ".join(f"ln -sfn {to} {name}" for name, to in {**refused, **allowed}.items())
    patch, left_out = patch_of(vmless_mayfly, script, "--exclude", "hidden")
    assert left_out == dict.fromkeys(refused, "link_leads_out")
    git(repo, "apply", input=patch)
    assert blobs(repo) == {**before, **allowed}


@no_vm
def test_gits_own_data_is_left_out_under_any_name(vmless_mayfly, tmp_path):
    repo = tmp_path / "repo"
    commit(repo, {"sub/file": "x\n"})
    git(repo, "init", "-q", "--bare", "bare.git")
    before = blobs(repo)
    hooks = [f"{name}/hook"
             for name in ["git~1", ".git.", ".git ", ".git:x", ".g\u200cit", "x\\.git"]]
    files = [*hooks, "bare.git/config", "new/HEAD", "new/objects/x", "new/refs/x"]
    script = "; ".join(f"mkdir -p '{os.path.dirname(path)}'; printf x >>'{path}'" for path in
                       [*files, ".git/hooks/x", ".GIT/config", "sub/.git/config", "./fine"])
    patch, left_out = patch_of(vmless_mayfly, f"{script}; ln -s fine .gitmodules; mkfifo pipe")
    assert left_out == {**dict.fromkeys([*files, ".GIT", "sub/.git", ".gitmodules"], "git_data"),
                        "pipe": "special_file"}
    git(repo, "-c", "core.protectHFS=true", "apply", input=patch)
    assert blobs(repo) == {**before, "fine": (b"x", 0)}


@no_vm
def test_large_files_and_hard_links(vmless_mayfly, tmp_path):
    repo = tmp_path / "repo"
    write_files(repo, {".git/first": "1\n", "one": "1\n", "long": "\n" * 2_000_001})
    os.link(repo / ".git/first", repo / "second")
    os.link(repo / "one", repo / "two")
    for name in "big", "big-too":
        with open(repo / name, "wb") as file:
            file.truncate(33 << 20)
    script = "echo 2 | tee -a big long one second; truncate -s 40M holes; echo small >big-too"
    shutil.copytree(repo, tmp_path / "copy")
    patch, _ = patch_of(vmless_mayfly, script)
    git(tmp_path / "copy", "apply", input=patch)
    subprocess.run(["sh", "-ec", script], cwd=repo, check=True, capture_output=True)
    assert blobs(tmp_path / "copy") == blobs(repo) and patch.count(b"GIT binary patch") == 4


@no_vm
def test_text_that_is_slow_to_compare_still_gives_a_patch(vmless_mayfly, tmp_path):
    old, new = ("".join(random.Random(seed).choices(["a\n", "b\n", "c\n"], k=150_000))
                for seed in (1, 2))
    write_files(tmp_path, {"repo/text": old})
    (vmless_mayfly.home / "shared/text").write_text(new)
    patch, _ = patch_of(vmless_mayfly, "cat /shared/text >text")
    git(tmp_path / "repo", "apply", input=patch)
    assert read_files(tmp_path / "repo") == {"text": new}


@no_vm
def test_refusals(vmless_mayfly, tmp_path):
    write_files(tmp_path, {"repo/a": "1\n", "other/b": "1\n"})

    def run(script, *args):
        return vmless_mayfly.sh(script, "--in", "repo", "-w", "repo", *args)

    assert_refused(vmless_mayfly.run("--patch", "p", "true"), "--patch needs --in")
    assert_refused(run("true", "--patch", "other"), "other is a folder")
    assert_refused(run("true", "--patch", "p", "--out", "a:p"), "two outputs")
    for args, why in [(["/usr:p"], "nothing was copied to /usr"),
                      (["p", "--in", "other:/tmp/other"], "name one, such as /tmp/other")]:
        done = run("echo ran", "--patch", *args)
        assert_refused(done, why)
        assert done.stdout == ""
    assert_refused(run("yes | head -c 5M >.gitignore", "--patch", "p"), ".gitignore rules are over")
    assert_refused(run("cd ..; rm -r repo; touch repo", "--patch", "p"), "no longer a folder")
    assert_refused(run("truncate -s 2G huge", "--patch", "p"), "larger than the disk")
    assert not (tmp_path / "p").exists()


@no_vm
def test_a_patch_is_an_output_like_any_other(vmless_mayfly, tmp_path):
    write_files(tmp_path, {"repo/a": "1\n"})
    args = "--in", "repo", "--patch", "out/p"
    result = vmless_mayfly.result("rm -r repo; false", *args)
    first = (tmp_path / "out/p").read_bytes()
    assert result["returncode"] == 1 and b"deleted file" in first
    assert result["files"] == [
        {"path": "/task/repo", "size": len(first), "sha256": hashlib.sha256(first).hexdigest()}]
    assert skipped(vmless_mayfly.result("false", *args)) == {"/task/repo": "run_failed"}
    assert (tmp_path / "out/p").read_bytes() == first
    assert vmless_mayfly.result("true", *args)["ok"] and (tmp_path / "out/p").read_bytes() == b""

    (tmp_path / "policy.json").write_text(json.dumps(
        {"version": 1, "engines": ENGINES, "images": ["*"], "commands": ["*"],
         "inputs": [str(tmp_path / "repo")], "outputs": [str(tmp_path / "out")]}))
    assert vmless_mayfly.result("true", "--policy", "policy.json", *args)["ok"]
    denied = vmless_mayfly.result("true", "--policy", "policy.json", "--in", "repo", "--patch", "p")
    assert denied["status"] == "denied" and not (tmp_path / "p").exists()


@no_vm
def test_diff_follows_each_copy_and_not_the_host(vmless_mayfly, tmp_path):
    files = {"a": "1\n", "src/b": "1\n", "src/c": "1\n"}
    write_files(tmp_path / "repo", files)
    with Sandbox(vmless_mayfly) as box:
        assert_refused(vmless_mayfly("diff", box.id), "nothing was copied in")
        succeeded(vmless_mayfly("cp", "repo", f"{box.id}:/task"))
        assert diff(box) == b""
        shutil.rmtree(tmp_path / "repo")
        box.output("cd repo; echo 2 | tee -a a src/b src/c; ln -s /etc out")
        write_files(tmp_path / "repo", files)
        (tmp_path / "repo/src/c").write_text("newer\n")
        succeeded(vmless_mayfly("cp", "repo/src/c", f"{box.id}:repo/src"))
        assert paths_in(diff(box)) == ["a", "src/b"]
        assert paths_in(diff(box, ":repo/src")) == ["src/b"]
        assert paths_in(diff(box, "", "--exclude", "a")) == ["src/b"]
        assert paths_in(diff(box, ":/task")) == ["repo/a", "repo/src/b"]
        result = json.loads(diff(box, "", "--json"))
        assert skipped(result) == {"/task/repo/out": "link_leads_out"}

        # Once a patch is applied, another copy starts the next one from there.
        box.output("rm repo/a")
        git(tmp_path / "repo", "apply", input=diff(box))
        assert read_files(tmp_path / "repo") == {"src/b": "1\n2\n", "src/c": "newer\n"}
        baseline = vmless_mayfly.home / "sandboxes" / box.id / "baseline"
        os.link(baseline, tmp_path / "shared")
        shared = baseline.read_bytes()
        for _ in range(8):
            succeeded(vmless_mayfly("cp", "repo", f"{box.id}:/task"))
        assert diff(box) == b""
        assert (tmp_path / "shared").read_bytes() == shared
        assert baseline.stat().st_size < 2 * len(shared)

        box.output("echo 3 >>repo/src/b; rm repo/out")
        sound = baseline.read_bytes()
        for damaged in (sound[:-1], sound.replace(b"src/b", b"src/x"),
                        sound.replace(b"1\n2\n", b"1\n9\n")):
            baseline.write_bytes(damaged)
            assert_refused(vmless_mayfly("diff", box.id), "damaged")


@no_vm
def test_diff_leaves_alone_what_was_not_copied_in(vmless_mayfly, tmp_path):
    write_files(tmp_path, {"repo/a": "1\n", "repo/.env": "secret\n", "more/b": "1\n"})
    (tmp_path / "repo/data").write_bytes(b"\0" + os.urandom(1 << 20))
    with Sandbox(vmless_mayfly, "--in", "repo", "--exclude", ".env") as box:
        assert (vmless_mayfly.home / "sandboxes" / box.id / "baseline").stat().st_size < 4096
        succeeded(vmless_mayfly("cp", "more", f"{box.id}:/task"))
        box.output("echo 2 | tee repo/.env repo/data more/.env")
        assert paths_in(diff(box)) == ["more/.env", "repo/data"]
        git(tmp_path, "apply", input=diff(box))
        assert (tmp_path / "repo/data").read_text() == "2\n"


@no_vm
def test_a_file_does_not_replace_a_folder_that_may_hold_more(vmless_mayfly, tmp_path):
    repo = tmp_path / "repo"
    commit(repo, {"lib/l": "l\n", "lib/modules/m": "m\n", "modules/m": "m\n", "src/a": "1\n"})
    patch, left_out = patch_of(vmless_mayfly, "rm -r lib; echo x | tee lib modules >src/a",
                               "--exclude", "modules/")
    assert left_out == {"lib": "cannot_apply", "modules": "cannot_apply"}
    git(repo, "apply", input=patch)
    assert (repo / "src/a").read_text() == "x\n" and (repo / "lib/modules/m").exists()


@no_vm
@pytest.mark.parametrize("change", [
    "ln -sf /dev/null .gitignore", "rm .gitignore; mkfifo .gitignore",
    "printf '%s\\n' .gitignore '!*.rc' '!env' >src/.gitignore"])
def test_nothing_changes_that_the_hosts_git_would_not_show(vmless_mayfly, tmp_path, change):
    commit(tmp_path / "repo", {".gitignore": "env\n*.rc\n", "src/a": "1\n", "src/env/old": "1\n"})
    patch, _ = patch_of(vmless_mayfly, f"{change}; cd src; echo 2 | tee a b env/old env/new x.rc")
    assert paths_in(patch) == ["src/a", "src/b"]


@no_vm
def test_files_from_a_subfolder_have_its_path(vmless_mayfly, tmp_path):
    repo = tmp_path / "repo"
    commit(repo, {"src/a": "1\n", "src/b/c": "1\n", "src/d/e": "1\n"})
    inputs = [f"--in=repo/src/{name}" for name in "abd"]
    assert vmless_mayfly.result("echo 2 | tee a b/c new", *inputs, "--patch", "p")["ok"]
    git(repo / "src", "apply", tmp_path / "p")
    assert git(repo, "status", "--porcelain") == b" M src/a\n M src/b/c\n?? src/new\n"


@no_vm
@pytest.mark.parametrize("top, copy", [("", "z.py"), ("sub/", "z.py"), ("sub/", "src/z.py")])
def test_what_the_host_has_beside_the_copies_is_left_alone(vmless_mayfly, tmp_path, top, copy):
    repo, near = tmp_path / "repo", copy.removesuffix("z.py")
    commit(repo, {f"{top}{near}.gitignore": ".envrc\n.venv\n",
                  **{top + near + name: "1\n" for name in ("z.py", "tests/t", "other", ".venv/v")},
                  f"{top}docs/d": "1\n"})
    with open(repo / ".gitignore", "a") as rules:
        rules.write("*.pth\n")
    (repo / top / near / "out").symlink_to(tmp_path)
    git(repo, "add", "-A")
    git(repo, "commit", "-qm", "Link")
    script = (f"set -e; echo 2 >docs; cd ./{near}; mkdir .venv fresh out; ln -s other link;"
              ": >.gitignore; echo 2 | tee z.py tests other .venv/x .envrc x.pth fresh/a "
              "fresh/.envrc out/x")
    result = vmless_mayfly.result(script, f"--in=repo/{top}{copy}:{copy}", "--patch", "p")
    assert result["ok"], result
    git(repo / top, "apply", tmp_path / "p")
    assert git(repo, "status", "--porcelain", "--ignored", "-uall").decode().splitlines() == [
        f" M {top}{copy}", f"?? {top}{near}fresh/a", f"!! {top}{near}.venv/v"]
    assert skipped(result) == {
        "/task/docs": "cannot_apply", f"/task/{near}link": "link_leads_out",
        **{f"/task/{near}{name}": "cannot_apply"
           for name in ("tests", "other", "out/x", ".gitignore")}}


@no_vm
def test_a_file_does_not_replace_the_folder_above_a_copy(vmless_mayfly, tmp_path):
    write_files(tmp_path, {"src/a": "1\n", "src/b": "1\n", "z": "1\n"})
    result = vmless_mayfly.result("rm -r src; echo 2 | tee src z", "--in=src/a:src/a", "--in=z",
                                  "--patch", "p")
    assert skipped(result) == {"/task/src": "cannot_apply"}
    git(tmp_path, "apply", "p")
    assert os.listdir(tmp_path / "src") == ["b"] and (tmp_path / "z").read_text() == "2\n"


@no_vm
def test_later_copies_bring_the_hosts_newer_rules(vmless_mayfly, tmp_path):
    commit(tmp_path / "repo", {"src/a": "1\n", "src/b": "1\n"})
    with Sandbox(vmless_mayfly, "--in", "repo/src/b") as box:
        write_files(tmp_path, {"repo/.gitignore": "*.rc\n"})
        succeeded(vmless_mayfly("cp", "repo/src/a", f"{box.id}:/task"))
        box.output("echo 2 | tee b new x.rc")
        assert paths_in(diff(box)) == ["src/b", "src/new"]


@no_vm
def test_many_files_of_one_folder_do_not_each_list_it(vmless_mayfly, tmp_path):
    write_files(tmp_path, {f"many/{number}": "" for number in range(400)})
    with Sandbox(vmless_mayfly, *(f"--in=many/{number}" for number in range(1, 400))) as box:
        assert (vmless_mayfly.home / "sandboxes" / box.id / "baseline").stat().st_size < 400 * 1000
        box.output("echo 2 | tee 0 399 new")
        assert paths_in(diff(box)) == ["399", "new"]


@no_vm
def test_a_folder_too_large_to_list_gets_no_new_file(vmless_mayfly, tmp_path):
    write_files(tmp_path, {"many/a": "1\n", "many/b": "", "many/c": ""})
    for number in range(49_998):
        os.link(tmp_path / "many" / "bc"[number % 2], tmp_path / f"many/{number}")
    result = vmless_mayfly.result("echo 2 | tee a new", "--in=many/a", "--patch", "p")
    assert skipped(result) == {"/task/new": "cannot_apply"}
    assert paths_in((tmp_path / "p").read_bytes()) == ["a"]


@no_vm
def test_a_bare_repository_is_left_out_in_any_case(vmless_mayfly, tmp_path):
    commit(tmp_path / "repo", {"old": ""})
    patch, left_out = patch_of(
        vmless_mayfly, "mkdir -p B/Objects B/Refs; touch B/head B/config B/Refs/x a")
    assert paths_in(patch) == ["a"] and left_out["B/config"] == "git_data"


@no_vm
def test_one_long_set_cannot_pass_the_matchers_budget(vmless_mayfly, tmp_path):
    write_files(tmp_path / "repo", {".gitignore": "[" * 4_000_000 + "*", "a": ""})
    result = vmless_mayfly.result("true", "--in", "repo", "--patch", "p")
    assert result["error"]["code"] == "too_complex"


@no_vm
def test_a_terminal_is_sent_no_control_character(vmless_mayfly, tmp_path):
    write_files(tmp_path / "repo", {"a": ""})
    ours, theirs = pty.openpty()
    with (open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal,
          Sandbox(vmless_mayfly, "--in", "repo") as box):
        succeeded(vmless_mayfly("exec", box.id, "--", "sh", "-c",
                                r"printf '\033[2K\r\302\233x\n' >/task/repo/a"))
        assert b"\x1b[2K\r" in diff(box)
        assert vmless_mayfly.popen("diff", box.id, stdout=terminal).wait() == 0
        shown = b""
        while not shown.endswith(b"x\r\n"):
            shown += screen.read(4096)
    assert shown.endswith("+^[[2K^M¿x\r\n".encode())


@no_vm
@pytest.mark.parametrize("note, copies, words", [
    ({"a": [{}] * 50_000}, 4, "over 256M"), ({"exclude": ["x"] * 3000}, 2, "--exclude globs")])
def test_an_imported_baselines_notes_are_bounded(vmless_mayfly, note, copies, words):
    def copy(path):
        """One folder, as vmm/patch/baseline.c stores it."""
        text = json.dumps(note).encode()
        index = struct.pack("<68xIIB3x", len(path), len(text), 2) + path + text
        return (struct.pack("<8sQQ32s", b"mfbase1", 0, len(index), path)
                + hashlib.sha256(index).digest() + index)

    with Sandbox(vmless_mayfly) as box:
        (vmless_mayfly.home / "sandboxes" / box.id / "baseline").write_bytes(
            b"".join(copy(b"task/%d" % number) for number in range(copies)))
        assert_refused(vmless_mayfly("diff", box.id), words)


@pytest.mark.smoke
def test_in_a_vm_with_no_git(mayfly, tmp_path):
    commit(tmp_path / "repo", {".gitignore": "*.o\n", "a": "1\n", "b": "1\n"})
    patch, _ = patch_of(mayfly, "rm -rf .git $(command -v git); echo 2 >a; rm b; "
                                "printf '\\0' | tee c c.o")
    git(tmp_path / "repo", "apply", "--index", input=patch)
    assert git(tmp_path / "repo", "status", "--porcelain", "--ignored") == b"M  a\nD  b\nA  c\n"
