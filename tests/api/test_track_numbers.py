"""A track number from a search must not enrol another person."""

import pytest

from gaitcli import Gait, WhichTrack
from gaitcli.perception.result_cache import pack_result
from tests.clips import get_clip_path


@pytest.mark.parametrize(("searched_clip", "is_renumbered"), [(1, False), (2, True)])
def test_number_that_denoted_another_track_in_a_search_is_refused_once(
    warm_cache, tmp_path, searched_clip, is_renumbered
):
    """The search result of clip 2, whose walker goes the other way, stands in for a differing numbering."""
    gait, video = Gait(), tmp_path / "hall.mp4"
    video.write_bytes(get_clip_path("ada", 1).read_bytes() + b"\0\0\0\x08free")  # Changes only the hash.
    extractor = gait.context.walk_extractor
    result = extractor.open_video(get_clip_path("ada", searched_clip), on_demand=True).cached_result
    keys = extractor.open_video(video, on_demand=True).keys
    gait.cache.store(keys.content_hash, keys.walks, pack_result(result))
    if is_renumbered:
        with pytest.raises(WhichTrack, match="track 1 of the earlier search"):
            gait.enroll(video, "ada", tracks=[1])
        assert not gait.people()
    assert gait.enroll(video, "ada", tracks=[1]).added == 1
