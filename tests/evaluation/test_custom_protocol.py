import numpy as np
import pytest

from gaitcli.api.datasets import prepare_dataset
from gaitcli.datasets.protocol_file import ProtocolRow, read_protocol_file
from gaitcli.datasets.store import StoredSequence
from gaitcli.errors import UsageError
from gaitcli.evaluation.custom_protocol import run_custom_protocol
from gaitcli.evaluation.protocols import EmbeddedTestSet
from tests.miniatures import create_miniature_dataset

HEADER = "person,recording,role\n"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    directory = tmp_path_factory.mktemp("protocol")
    root = create_miniature_dataset("oumvlp", directory / "dataset", pickled=True)
    return prepare_dataset("oumvlp", root, store_directory=directory / "store")


def test_metrics_match_worked_example():
    entries = [  # person, role, view, condition, one-dimensional embedding
        ("a", "gallery", "front", "plain", 0),
        ("b", "gallery", "front", "plain", 10),
        ("a", "gallery", "side", "plain", 20),
        ("b", "gallery", "side", "plain", 4),
        ("a", "probe", "front", "coat", 1),  # Its mates have ranks 1 and 4.
        ("b", "probe", "side", "coat", 9),  # Ranks 1 and 2.
        ("a", "probe", "side", "bag", 3),  # Ranks 2 and 4.
    ]
    rows = {
        StoredSequence(person, str(index), "walk", "test", 0, 1, False): ProtocolRow(
            index, person, "", *cells
        )
        for index, (person, *cells, _) in enumerate(entries)
    }
    embeddings = np.array([entry[-1] for entry in entries], np.float32).reshape(-1, 1, 1)
    result = run_custom_protocol(rows, EmbeddedTestSet(list(rows), embeddings, "euclidean", "cpu"))
    expected = {"rank1": 200 / 3, "rank5": 100, "rank10": 100, "rank20": 100, "map": 75, "minp": 200 / 3}
    assert result.metrics == pytest.approx(expected | {"cross_view/bag": 100, "cross_view/coat": 50})
    assert result.by_condition["bag"]["map"] == 50
    assert result.view_matrices["cross_view/coat"] == {
        "front": {"front": 100, "side": 0},
        "side": {"front": 100, "side": 100},
    }


def test_bench_tests_listed_recordings_of_any_split(run_gait, store, tmp_path):
    lines = ["Person, Recording, Role, View, Comment", ",,,,"]
    for person in "00001", "00002":
        lines += [f"{person},01/000,Gallery,front,", f"{person},00/090,probe,side,late"]
    (tmp_path / "p.csv").write_text("\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    options = ["--root", store.directory, "--protocol", tmp_path / "p.csv", "--model", "mean-silhouette"]
    result = run_gait("bench", "--dataset", "oumvlp", *options)
    assert "2 people" in result.stdout and "not in p.csv: 20" in result.stdout
    assert ["side", "100.0", "100.0"] in [line.split() for line in result.stdout.splitlines()]


def test_file_extension_is_optional_and_row_covers_all_walks(store, tmp_path):
    directory_store = store.exclude_people([])
    directory_store.dataset = "folder"
    names = [("door.mp4", "walk#1"), ("door.mp4", "walk#2"), ("hall.mp4", "walk"), ("hall.mov", "walk")]
    directory_store.sequences = [StoredSequence("ada", *name, "train", 0, 1, False) for name in names]
    path = tmp_path / "p.csv"
    path.write_text(HEADER + "ada,door,gallery\nada,hall.mov,probe")
    rows = read_protocol_file(path).match_sequences(directory_store)
    assert [row.role for row in rows.values()] == ["gallery", "gallery", "probe"]
    path.write_text(HEADER + "ada,door,gallery\nada,hall,probe")
    with pytest.raises(UsageError, match="line 3: 2 usable recordings"):
        read_protocol_file(path).match_sequences(directory_store)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_delimiter_and_label_case_do_not_change_rows(tmp_path, delimiter):
    text = "person,recording,role,view\nAda,a,gallery,Front\nAda,b,probe,front"
    (tmp_path / "p.csv").write_text(text.replace(",", delimiter))
    rows = read_protocol_file(tmp_path / "p.csv").rows
    assert rows == [(2, "Ada", "a", "gallery", "front", ""), (3, "Ada", "b", "probe", "front", "")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "first row"),
        ("person,file,role", "columns person, recording, role"),
        (HEADER + "00001,01/000,gallery", "no row has the role probe"),
        (HEADER + "00001,01/000,query", "line 2: role must be"),
        (HEADER + "00001,,probe", "line 2 has no recording"),
        (HEADER + "00001,01/000,gallery\n1,00/000,probe", "line 3: .* people 00001"),
        (HEADER + "00001,01/000,gallery\n00001,01/000,probe", "line 3 repeats the recording of line 2"),
    ],
)
def test_invalid_file_raises_usage_error(store, tmp_path, text, message):
    (tmp_path / "p.csv").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_protocol_file(tmp_path / "p.csv").match_sequences(store)
