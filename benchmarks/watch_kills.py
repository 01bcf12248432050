"""Kills `gait watch` at random while a recorder writes, and checks that no pass is lost or repeated.

It runs the model of tests/watch/recorder_model.py, and exits with an AssertionError if the check fails.
"""

import logging
import os
import sys
import tempfile
from pathlib import Path

from common import REPOSITORY, create_parser

sys.path.insert(0, str(REPOSITORY))


def main() -> None:
    """Enrol the example people in a temporary `GAIT_HOME`, run the model, and print its counts."""
    parser = create_parser(__doc__)
    parser.add_argument("--kills", type=int, default=200, help="the number of SIGKILLs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-memo", action="store_true", help="run the networks on repeated inputs too")
    parser.add_argument("--keep", action="store_true", help="keep the files, the event store and the log")
    arguments = parser.parse_args()
    from gaitcli import Gait
    from gaitcli.files import get_data_directory
    from tests.clips import PEOPLE, get_clip_path
    from tests.watch import recorder_model

    recorder_model.logger.addHandler(logging.StreamHandler())
    recorder_model.logger.setLevel(logging.INFO)
    (models_directory := get_data_directory() / "models").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(delete=not arguments.keep) as directory:
        print(f"running in {directory}", flush=True)
        (home := Path(directory, "home")).mkdir()
        (home / "models").symlink_to(models_directory)
        os.environ["GAIT_HOME"] = str(home)
        gait = Gait()
        for name in PEOPLE:
            gait.enroll(get_clip_path(name, 1), name)
        model_run = recorder_model.ModelRun(Path(directory), arguments.seed, not arguments.no_memo)
        counts = model_run.run(arguments.kills)
    for label, count in sorted(counts.items()):
        print(f"{count:6}  {label}")


if __name__ == "__main__":
    main()
