import os
import shutil
from pathlib import Path

import pytest

from serve.cluster.embedded.folder import NodeFolder
from serve.errors import Unavailable


def test_a_folder_whose_name_another_user_has_taken_is_not_filled(tmp_path, monkeypatch):
    (tmp_path / "ports").write_text("1")
    folder, own = NodeFolder(tmp_path), os.geteuid()
    shutil.rmtree(tmp_path)
    tmp_path.mkdir()
    monkeypatch.setattr(os, "geteuid", lambda: own + 1)
    with pytest.raises(Unavailable, match="was deleted, and cannot be put back"):
        folder.restore()
    assert not list(tmp_path.iterdir())


def test_a_link_that_ray_replaces_meanwhile_does_not_stop_the_start(tmp_path, monkeypatch):
    kept, link = tmp_path / "ports.json", tmp_path / "session_latest"
    kept.write_text("{}")
    link.symlink_to(tmp_path)
    readlink = Path.readlink
    monkeypatch.setattr(Path, "readlink", lambda path: path.unlink() or readlink(path))
    folder = NodeFolder(tmp_path)
    kept.unlink()
    folder.restore()
    assert kept.read_text() == "{}"
