import cv2
import numpy as np
import pytest

from gaitcli.cache import Cache
from gaitcli.errors import InputError, UsageError
from gaitcli.perception.network_selection import PerceptionSettings
from gaitcli.perception.reasons import DropReason
from gaitcli.perception.walk_extractor import WalkExtractor
from tests.footage import draw_stick_walker

MASKS = draw_stick_walker(40)


def extract_track(directory, masks=(), name_format="{:03}.png", fps=25, cache=None, **options):
    """Write `masks` to `directory`, and return the track that is extracted from it."""
    for index, mask in enumerate(masks):
        path = directory / name_format.format(index)
        cv2.imencode(path.suffix, mask)[1].tofile(path)
    extractor = WalkExtractor(PerceptionSettings(device="cpu"), cache)
    return extractor.extract_from_masks(directory, fps, **options).tracks[0]


@pytest.fixture(scope="module")
def expected_silhouettes(tmp_path_factory):
    (walk,) = extract_track(tmp_path_factory.mktemp("masks"), MASKS).walks
    return walk.silhouettes


@pytest.mark.parametrize(
    ("name_format", "encode"),
    [
        ("{}.png", lambda mask: mask // 255),
        ("cam2_f{}_マスク.PNG", lambda mask: mask),
        ("{}.png", lambda mask: mask.astype(np.uint16) * 257),
        ("{}0.bmp", lambda mask: np.dstack([mask * 0, mask * 0, mask // 2])),
        ("{}.png", lambda mask: np.dstack([mask * 0 + 255] * 3 + [mask])),
        ("{}.png", lambda mask: mask.clip(1)),
        ("{}.png", lambda mask: 255 - mask),
        ("{}.png", lambda mask: (mask > 0) * (np.arange(240, dtype=np.uint8)[:, None] // 19 % 11 + 1)),
        ("{}.png", lambda mask: np.where(mask[..., None], (37, 231, 253), (84, 1, 68)).astype(np.uint8)),
        ("{}.png", lambda mask: cv2.rectangle(mask.copy(), (80, 20), (81, 21), 255, -1)),
        ("{}.png", lambda mask: cv2.circle(mask.copy(), (150, 232), 5, 255, -1)),
        (
            "{}.png",
            lambda mask: np.maximum(mask, np.random.default_rng(0).random(mask.shape) > 0.9).astype(np.uint8),
        ),
    ],
)
def test_walk_is_independent_of_the_mask_encoding(name_format, encode, expected_silhouettes, tmp_path):
    (walk,) = extract_track(tmp_path, map(encode, MASKS), name_format).walks
    assert len(walk) == 40 and walk.keypoints is None
    assert np.array_equal(walk.silhouettes, expected_silhouettes)


def test_jpeg_artefacts_do_not_shrink_the_body(expected_silhouettes, tmp_path):
    (walk,) = extract_track(tmp_path, MASKS, "{}.jpg").walks
    assert np.abs(walk.silhouettes.astype(int) - expected_silhouettes).mean() < 1


def test_aligned_masks_are_not_dropped_as_truncated(expected_silhouettes, tmp_path):
    assert len(extract_track(tmp_path, expected_silhouettes[:, :, 10:54]).walks[0]) == 40


@pytest.mark.parametrize("fps", [10, 30, 60])
def test_masks_are_resampled_to_the_fixed_frame_rate(fps, tmp_path):
    (walk,) = extract_track(tmp_path, draw_stick_walker(2 * fps, fps=fps), fps=fps).walks
    assert walk.seconds == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize(
    ("masks", "expected_reason"),
    [
        (MASKS[:12], DropReason.TOO_SHORT),
        (MASKS[:1].repeat(40, axis=0), DropReason.NOT_WALKING),
        (MASKS * 0, DropReason.BAD_MASK),
        (MASKS[:, 70:], DropReason.TRUNCATED),
    ],
)
def test_unusable_masks_have_a_typed_reason_even_when_cached(masks, expected_reason, tmp_path, gait_home):
    cache = Cache(gait_home / "cache")
    for track in extract_track(tmp_path, masks, cache=cache), extract_track(tmp_path, cache=cache):
        assert track.reason is expected_reason and next(iter(track.dropped)) is expected_reason


def test_use_cache_false_stores_nothing(tmp_path, gait_home):
    cache = Cache(gait_home / "cache")
    extract_track(tmp_path, MASKS, cache=cache, use_cache=False)
    assert not list(cache.directory.rglob("*.zip"))


def test_empty_directory_is_rejected(tmp_path):
    with pytest.raises(InputError, match="no mask images"):
        extract_track(tmp_path)


def test_unreadable_image_is_rejected(tmp_path):
    (tmp_path / "1.png").write_text("not an image")
    with pytest.raises(InputError, match=r"1\.png: not a readable image"):
        extract_track(tmp_path)


def test_nan_fps_is_rejected(tmp_path):
    with pytest.raises(UsageError, match="fps must be"):
        extract_track(tmp_path, fps=float("nan"))


@pytest.mark.parametrize("side", [9000, 30000])
def test_oversized_mask_is_rejected_from_its_header(tmp_path, side):
    (tmp_path / "1.pgm").write_bytes(f"P5 {side} {side} 255 ".encode() + bytes(1000))
    with pytest.raises(InputError, match="limit of 8192"):
        extract_track(tmp_path)
