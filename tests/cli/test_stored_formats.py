"""Every release must read these fixtures completely. Never regenerate them: a new format gets new files.

They contain the synthetic people's second clips: two enrolled from video, and one, expired, from masks.
"""

import hashlib
import shutil

import numpy as np
import pytest

from gaitcli.gallery import index
from gaitcli.gallery.database import Gallery, verify_checksum
from tests.clips import FIXTURES, get_clip_path
from tests.gallery.factories import execute_sql, read_contents

FORMAT_1_GALLERY = FIXTURES / "gallery-format-1.sqlite"
# Name, consent, expiry, segmenter type, source, and the SHA-256 prefix of the walk's arrays.
EXPECTED_WALKS = [
    ("Ben Müller 李", None, None, "blazepose", "ben-2.mp4", "b9aad23d100e2025"),
    ("ada", "a synthetic walker", "2999-12-31", "blazepose", "ada-2.mp4", "b5aca3dede4b4394"),
    ("cleo", None, "2020-01-01", "masks", "masks/cleo-2", "24b36104d4ce6092"),
]


@pytest.fixture(params=["gallery-format-1.sqlite", "gallery-format-2.sqlite", "export-format-1.zip"])
def stored_gallery(request, run_gait, gait_home):
    """Install each fixture as the default gallery."""
    if request.param.endswith(".zip"):
        assert run_gait("import", FIXTURES / request.param).status == 0
    else:
        shutil.copy(FIXTURES / request.param, gait_home / "gallery.sqlite")


def test_stored_gallery_is_read_completely(run_gait, stored_gallery):
    perception, rows = read_contents(Gallery())
    assert perception == {"segmenter": "blazepose", "pose": "blazepose"}
    walks = [
        (*row[:3], *row[4:6], hashlib.sha256(row[-2] + (row[-1] or b"")).hexdigest()[:16]) for row in rows
    ]
    assert walks == EXPECTED_WALKS
    assert [person["enrolled"][:10] for person in run_gait("list", "--json").records] == ["2027-01-02"] * 3


def test_current_model_searches_a_stored_gallery(run_gait, stored_gallery, warm_cache):
    records = run_gait("identify", get_clip_path("ada", 1), get_clip_path("ben", 1), "--json").records
    rankings = [[candidate["id"] for candidate in record["tracks"][0]["candidates"]] for record in records]
    assert rankings == [["ada", "Ben Müller 李"], ["Ben Müller 李", "ada"]]


def test_stored_index_codes_match_the_current_encoder(tmp_path):
    path = shutil.copy(FORMAT_1_GALLERY, tmp_path)
    rows = execute_sql(path, "SELECT vector FROM embeddings ORDER BY walk")
    embeddings = np.stack([index.deserialize_embedding(blob) for (blob,) in rows])
    block = execute_sql(path, "SELECT entries FROM index_blocks")[0][0]
    entries = np.frombuffer(verify_checksum(block), index.ENTRY_DTYPE)
    assert np.unpackbits(entries["code"] ^ index.encode_embeddings(embeddings)).mean() < 0.001


def test_reading_does_not_upgrade_a_format_1_gallery(run_gait, gait_home, tmp_path):
    path = shutil.copy(FORMAT_1_GALLERY, gait_home / "gallery.sqlite")
    assert run_gait("export", tmp_path / "all.zip").status == 0
    assert path.read_bytes() == FORMAT_1_GALLERY.read_bytes()


def test_writing_upgrades_a_format_1_gallery(run_gait, gait_home, warm_cache):
    path = shutil.copy(FORMAT_1_GALLERY, gait_home / "gallery.sqlite")
    rows_before = read_contents(Gallery())[1]
    assert run_gait("enroll", get_clip_path("ada", 1), "--id", "ada").status == 0
    assert execute_sql(path, "PRAGMA user_version") == [(2,)]
    assert set(rows_before) < set(read_contents(Gallery())[1])
