import os

from tests.watch.recorder_model import ModelRun


def test_every_pass_is_stored_once_and_delivered_despite_random_kills(enrolled_gallery, tmp_path):
    seed, kill_count = int(os.environ.get("GAIT_MODEL_SEED", 0)), int(os.environ.get("GAIT_MODEL_KILLS", 3))
    counts = ModelRun(tmp_path, seed).run(kill_count)
    assert counts["passes identified"] == counts["passes"]
    assert counts["SIGKILL with a partly read file"]
