"""Each way of installing Weft serves a model without the checkout. `make test-install` runs these."""

import os
import re
import subprocess
from pathlib import Path

import harness
import pytest
from harness import ROOT, Server


def run(*command, cwd=ROOT, **options):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture
def files_used_in_serving(monkeypatch, tmp_path):
    """Serves a model with a binary, and gives the programs and libraries that it had loaded."""

    def serve(binary):
        monkeypatch.setattr(harness, "WEFT", binary)
        monkeypatch.chdir(tmp_path)
        with Server() as server:
            assert "Paris" in server.complete("The capital of France is", temperature=0)["text"]
            mappings = Path(f"/proc/{server.process.pid}/maps").read_text().splitlines()
        used = {Path(line[line.index("/") :]) for line in mappings if " r-xp " in line and "/" in line}
        assert binary in used and not any(path.is_relative_to(ROOT.resolve()) for path in used)
        return used

    return serve


def is_self_contained(used):
    libtorch = (ROOT / ".libtorch").resolve().parent
    return not any(path.is_relative_to(libtorch) for path in used)


def test_the_archive_runs_wherever_it_is_unpacked(tmp_path, files_used_in_serving):
    archive = run("scripts/dist.sh", tmp_path, "cpu").strip()
    run("tar", "-xf", archive, cwd=tmp_path)
    moved = Path(archive.removesuffix(".tar.gz")).rename(tmp_path / "another name")
    (tmp_path / "link").symlink_to(moved / "bin/weft")
    assert run(tmp_path / "link", "--version").startswith("weft ")
    assert is_self_contained(files_used_in_serving(moved / "bin/weft"))


def test_the_installed_binary_searches_only_its_own_libraries(tmp_path):
    run("scripts/install.sh", tmp_path, "cpu")
    dynamic = run("readelf", "--dynamic", tmp_path / "bin/weft")
    assert re.findall(r"R(?:UN)?PATH.*\[(.*)\]", dynamic) == ["$ORIGIN/../lib/weft/torch/lib"]
    assert run(tmp_path / "bin/weft", "--version").startswith("weft ")


def test_make_install_brings_completions_and_uninstall_leaves_no_file(tmp_path, files_used_in_serving):
    prefix = tmp_path / "a prefix"
    run("make", "install", f"PREFIX={prefix}", "DEVICE=cpu")
    assert is_self_contained(files_used_in_serving(prefix / "bin/weft"))
    assert "--kv-cache" in (prefix / "share/bash-completion/completions/weft").read_text()
    run("make", "uninstall", f"PREFIX={prefix}")
    assert not [path for path in prefix.rglob("*") if path.is_file()]


def test_cargo_install_from_git(tmp_path, files_used_in_serving):
    """As docs/deployment.md has it, from the last commit. It is a cold build, unless CARGO_TARGET_DIR is warm."""
    run("git", "clone", "--quiet", ROOT, tmp_path / "source")
    run("cp", "scripts/setup.sh", tmp_path)
    script = 'eval "$(bash setup.sh env)" && cargo install --locked --git "file://$PWD/source" --root . weft'
    run("bash", "-c", f"{script} && rm -rf source", cwd=tmp_path, env={**os.environ, "PWD": str(tmp_path)})
    files_used_in_serving(tmp_path / "bin/weft")
