"""Enrol the three synthetic walkers into a temporary gallery, then identify another clip of each."""

import tempfile
from pathlib import Path

from gaitcli import Gait

CLIP_DIRECTORY = Path(__file__).parent / "clips"

with tempfile.TemporaryDirectory() as directory:
    gait = Gait(Path(directory) / "gallery.sqlite")
    for name in ("ada", "ben", "cleo"):
        gait.enroll(CLIP_DIRECTORY / f"{name}-1.mp4", name, consent="a synthetic walker")

    for clip in sorted(CLIP_DIRECTORY.glob("*-2.mp4")):
        for track in gait.identify(clip).tracks:
            scores = ", ".join(f"{candidate.id} {candidate.score:.2f}" for candidate in track.candidates)
            print(f"{clip.name}: {track.id or track.outcome} ({scores or track.reason})")
