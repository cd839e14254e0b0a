"""Compiling once, the cache, and other processors. One test pays for the only cold compile."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import platformdirs
import pytest
from kernel_digest import GOLDEN

from pgmech.spec import Spec
from pgmech.training import simd
from pgmech.training.simd import compiler

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="Names x86 processors.")


@pytest.mark.slow
def test_two_processes_compile_once_for_another_processor_to_the_same_bits(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")} | {
        "HOME": str(tmp_path / "home"),
        "XDG_CACHE_HOME": str(tmp_path / "home/cache"),
        "NUMBA_CPU_NAME": "generic",  # On x86: four lanes a register, and FMA in software.
    }
    command = [sys.executable, Path(__file__).with_name("kernel_digest.py")]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    started = [subprocess.Popen(command, env=environment, **pipes) for _ in range(2)]
    digests, notes = zip(*(process.communicate() for process in started), strict=True)
    assert [digest.strip() for digest in digests] == [GOLDEN[simd.VERSION]] * 2, notes
    assert "".join(notes).count("Compiling") == 1
    assert list((tmp_path / "home").rglob("*.nbc"))


def test_an_edit_to_any_file_changes_the_cache(tmp_path, monkeypatch):
    files = [Path(shutil.copy(path, tmp_path)) for path in compiler._SOURCES]
    monkeypatch.setattr(compiler, "_SOURCES", files)
    folders = {compiler.cache_folder()}
    for path in files:
        path.write_bytes(path.read_bytes() + b"\n")
        folders.add(compiler.cache_folder())
    assert len(folders) == len(files) + 1


def test_the_cache_is_the_users_unless_numba_has_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert compiler.cache_folder().parent == tmp_path
    monkeypatch.delenv("NUMBA_CACHE_DIR")
    assert compiler.cache_folder().parent == platformdirs.user_cache_path("pgmech")


def test_a_cache_that_cannot_be_written_costs_only_a_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()  # Unlike a mode, a file in the way also stops root.
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "file"))
    folders = []
    monkeypatch.setattr(compiler, "_compile", folders.append)
    compiler._load.__wrapped__()
    assert folders == [None]
    assert "set NUMBA_CACHE_DIR" in caplog.text


@on_x86
@pytest.mark.parametrize(
    ("name", "features", "slow"),
    [("sandybridge", "", True), ("haswell", "", False), ("haswell", "-fma", True), ("x86-64", "+fma", False)],
)
def test_is_slow_without_fused_multiply_add(monkeypatch, name, features, slow):
    monkeypatch.setenv("NUMBA_CPU_NAME", name)
    monkeypatch.setenv("NUMBA_CPU_FEATURES", features)
    assert ("FMA" in (simd.slow_here() or "")) == slow


def test_is_unsupported_with_numba_switched_off(monkeypatch):
    assert simd.unsupported(Spec()) is None
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    assert "NUMBA_DISABLE_JIT" in simd.unsupported(Spec())
