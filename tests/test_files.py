"""Writing among a user's files, and locks."""

import json
import resource
import stat
import subprocess
import sys

import pandas as pd
import pytest

import pgmech
from pgmech.files import write_files, write_output
from pgmech.locks import Lock
from pgmech.results import style


def report(*names):
    return pgmech.Report("Title", {}, {name: pd.DataFrame({name: [1]}) for name in names})


def test_a_used_folder_holds_one_call_and_the_users_own_files(tmp_path, caplog):
    report("old", "edited", "both").write(tmp_path)
    (tmp_path / "edited.csv").write_text("the user's changes")
    (tmp_path / "mine.csv").write_text("the user's own")
    report("both", "new").write(tmp_path)
    assert {path.stem for path in tmp_path.glob("*.csv")} == {"edited", "mine", "both", "new"}
    assert "not of this call: edited.csv." in caplog.text


def test_a_users_file_with_the_name_of_an_output_is_kept(tmp_path, caplog):
    (tmp_path / "mine.csv").write_text("the user's own")
    report("mine", "edited", "ours").write(tmp_path)
    for edit in ("one edit", "another"):
        (tmp_path / "edited.csv").write_text(edit)
        report("mine", "edited", "ours").write(tmp_path)
    report("new").write(tmp_path)
    kept = {path.name: path.read_text() for path in tmp_path.glob("*.*.*")}
    assert kept == {
        "mine.yours.csv": "the user's own",
        "edited.yours.csv": "one edit",
        "edited.yours-2.csv": "another",
    }
    assert "as mine.yours.csv" in caplog.text


def test_another_analysis_takes_nothing_from_a_folder(tmp_path):
    def write(analysis, number, table):
        tables = {table: pd.DataFrame({"x": [number]})}
        pgmech.Report("Title", {"n": number}, tables, analysis=analysis).write(tmp_path)
        return {path.name: json.loads(path.read_text())["n"] for path in tmp_path.glob("result*")}

    write("geometry a/b", 1, "pairs")
    assert write("probe", 2, "layers") == {"result.json": 2, "result.geometry-a-b.json": 1}
    assert {path.stem for path in tmp_path.glob("*.csv")} == {"pairs", "layers"}
    assert write("geometry a/b", 3, "triples") == {"result.json": 3, "result.probe.json": 2}
    assert {path.stem for path in tmp_path.glob("*.csv")} == {"triples", "layers"}
    (tmp_path / "pgmech-files.json").write_text('{"result.json": ["of the first release"]}')
    assert write("probe", 4, "layers")["result.earlier.json"] == 3


def test_a_pdf_embeds_real_fonts():
    pdf = style.render(style.panels(height=1, title="χ")[0], "pdf")
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf


def test_a_manifest_removes_nothing_outside_its_folder(tmp_path):
    report("victim").write(tmp_path / "a")
    (tmp_path / "b").mkdir()
    manifest = (tmp_path / "a" / "pgmech-files.json").read_text()
    (tmp_path / "b" / "pgmech-files.json").write_text(manifest.replace("victim", "../a/victim"))
    report("new").write(tmp_path / "b")
    assert (tmp_path / "a" / "victim.csv").exists()


def test_a_file_keeps_its_mode_and_its_links(tmp_path):
    target, soft, hard = (tmp_path / name for name in ("target", "soft", "hard"))
    target.touch(0o600)
    soft.symlink_to(target)
    write_output(soft, b"one")
    assert (soft.is_symlink(), target.read_bytes(), stat.S_IMODE(target.stat().st_mode)) == (
        True,
        b"one",
        0o600,
    )
    hard.hardlink_to(target)
    write_output(hard, b"two")
    assert target.read_bytes() == b"two"
    write_files({hard: b"three"})  # In a store, linked files are those of two runs, or of a backup.
    assert target.read_bytes() == b"two"


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch, store):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(store)
    pgmech.events(out="~/x/events.csv", store="~/store")
    report("a").write("~/x")
    assert {"events.csv", "a.csv"} <= {path.name for path in (tmp_path / "x").iterdir()}
    assert not (store / "~").exists()


@pytest.mark.parametrize("shared", [False, True])
def test_a_lock_holds_against_threads_and_processes(tmp_path, shared):
    file = tmp_path / "locks"
    script = (
        "import sys, pathlib; from pgmech.locks import Lock; file = pathlib.Path(sys.argv[1]); "
        "print(Lock(file, 'a').is_free(), Lock(file, 'a', True).is_free(), Lock(file, 'b').is_free())"
    )
    with Lock(file, "a", shared):
        assert (Lock(file, "a").is_free(), Lock(file, "a", True).is_free()) == (False, shared)
        assert Lock(file, "b").is_free()  # Neither test may have dropped the process's lock.
        other = subprocess.run([sys.executable, "-c", script, file], capture_output=True, text=True)
        assert other.stdout == f"False {shared} True\n"
    assert Lock(file, "a").is_free()


def test_many_locks_need_one_open_file(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    locks = [Lock(tmp_path / "locks", str(number)) for number in range(300)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert all(lock.try_acquire() for lock in locks)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for lock in locks:
            lock.release()
