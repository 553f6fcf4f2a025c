"""In a room, Python's file calls do what they really would, and the real files stay as they were."""

import os
import random
import shutil
import tempfile
from pathlib import Path

import pytest

from fxguard import confine
from fxguard.confine import overlay
from support import contents_of

NAMES = ["a", "b", "d", "d/a", "d/e", "d/e/a", "link", "link/a", "new", "new/a"]


def write(path, mode):
    with open(path, mode) as file:
        file.write(mode)


def walk(root):
    return sorted((os.path.relpath(folder, root), sorted(dirs), sorted(files)) for folder, dirs, files in os.walk(root))


CALLS = {
    **{mode: lambda a, b, mode=mode: write(a, mode) for mode in ("w", "a", "x", "r+")},
    "read": lambda a, b: a.read_text(),
    "mkdir": lambda a, b: a.mkdir(),
    "makedirs": lambda a, b: os.makedirs(a, exist_ok=True),
    "unlink": lambda a, b: a.unlink(),
    "rmdir": lambda a, b: a.rmdir(),
    "rmtree": lambda a, b: shutil.rmtree(a),
    "replace": lambda a, b: os.replace(a, b),
    "copy": lambda a, b: shutil.copy2(a, b) and None,
    "symlink": lambda a, b: a.symlink_to(os.path.relpath(b, a.parent)),
    "truncate": lambda a, b: os.truncate(a, 1),
    "list": lambda a, b: sorted(os.listdir(a)),
    "glob": lambda a, b: sorted(path.name for path in a.glob("*")),
    "ask": lambda a, b: (a.exists(), a.is_dir(), a.is_symlink(), a.is_file() and a.stat().st_size),
}


def planted(root):
    (root / "d" / "e").mkdir(parents=True)
    for name in ("a", "d/a", "d/e/a"):
        (root / name).write_text(f"old {name}")
    (root / "link").symlink_to("d")
    return root


def outcomes(root, seed):
    draw, found = random.Random(seed), []
    for _ in range(12):
        name, paths = draw.choice(list(CALLS)), draw.sample(NAMES, 2)
        try:
            found.append((name, paths, CALLS[name](*(root / path for path in paths))))
        except (OSError, RuntimeError):
            found.append((name, paths, "raises"))
    return found, walk(root)


@pytest.mark.slow
def test_random_calls_give_what_they_really_would(tmp_path):
    for seed in range(40, 80):
        real, kept = planted(tmp_path / f"real{seed}"), planted(tmp_path / f"kept{seed}")
        before, wanted = contents_of(kept), [outcomes(real, seed), outcomes(real, -seed - 1)]
        with confine.confined():
            assert outcomes(kept, seed) == wanted[0], seed
            for _ in range(2):  # each inner room starts from the outer one's files
                with confine.confined():
                    assert outcomes(kept, -seed - 1) == wanted[1], seed
        assert contents_of(kept) == before


def test_scratch_space_and_stand_ins_are_gone_after_an_interrupt(tmp_path):
    originals = open, os.stat, os.remove
    with pytest.raises(KeyboardInterrupt), confine.confined() as room:
        (tmp_path / "a").write_text("new")
        folder = tempfile.mkdtemp()
        raise KeyboardInterrupt
    assert room.scratch.path and not os.path.exists(room.scratch.path) and not os.path.exists(folder)
    assert (open, os.stat, os.remove) == originals and type(open) is type(len) and not contents_of(tmp_path)


def test_a_file_keeps_its_name_and_so_does_an_error(tmp_path):
    with confine.confined(), open(tmp_path / "a", "w") as file:
        assert file.name == str(tmp_path / "a")
        with pytest.raises(FileNotFoundError, match=f"{tmp_path}/b'"):
            os.stat(tmp_path / "b")


def test_a_large_file_is_renamed_and_appended_to_with_no_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(overlay, "LARGEST_COPY", 4)
    (tmp_path / "big").write_text("0123456789")
    with confine.confined():
        os.rename(tmp_path / "big", tmp_path / "old")
        assert (tmp_path / "old").read_text() == "0123456789"
        write(tmp_path / "old", "a")
        assert (tmp_path / "old").stat().st_size == 11
    with pytest.raises(confine.Refused, match="too large"), confine.confined():
        write(tmp_path / "big", "a")
        (tmp_path / "big").read_text()
    assert contents_of(tmp_path) == {"big": b"0123456789"}


def test_a_new_folder_can_become_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(planted(tmp_path))
    before = contents_of(tmp_path)
    with confine.confined():
        os.mkdir("run")
        os.chdir("run")
        Path("../a").write_text(Path("../d/a").read_text())
        assert (tmp_path / "a").read_text() == "old d/a"
    assert Path.cwd() == tmp_path and contents_of(tmp_path) == before
