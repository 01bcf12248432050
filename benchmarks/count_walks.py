"""Print the usable walks of each input as JSON lines. `footage_faults.py` runs this in each checkout.

An input is a video, or an .npz file with one sequence of masks per array.
"""

import json
import os
import sys
import zlib
from pathlib import Path

import numpy as np

from gaitcli.cache import Cache

cache = Cache(Path(os.environ["GAIT_HOME"]) / "cache")
try:
    from gaitcli.perception.silhouettes.mask_directory import build_track, iter_mask_samples
    from gaitcli.perception.walk_extractor import PerceptionSettings, WalkExtractor

    extract_from_video = WalkExtractor(PerceptionSettings(device="cpu"), cache).extract_from_video
except ModuleNotFoundError:  # the module layout of release 0.2.0
    from gaitcli.perception.perception import Perception, PerceptionSettings
    from gaitcli.perception.silhouettes.mask_folder import samples_of as iter_mask_samples
    from gaitcli.perception.silhouettes.mask_folder import track_of as build_track

    extract_from_video = Perception(PerceptionSettings(device="cpu"), cache).observe


def print_walks(tracks: list) -> None:
    """Print a checksum of the silhouettes of each walk in `tracks`."""
    print(json.dumps([zlib.crc32(walk.silhouettes.tobytes()) for track in tracks for walk in track.walks]))


for path in map(Path, sys.argv[1:]):
    if path.suffix == ".npz":
        for masks in np.load(path).values():
            print_walks([build_track(iter_mask_samples(masks, 25, True))])
    else:
        print_walks(extract_from_video(path).tracks)
