"""Render the synthetic walkers in `clips/`, optionally with another duration, size or output directory."""

import argparse
from pathlib import Path

import av
import numpy as np

from gaitcli.synthetic.footage import render_footage
from gaitcli.synthetic.population import sample_walkers
from gaitcli.walk import FPS

# Training uses person IDs from 0 up, so the shipped weights were not trained on these.
PERSON_IDS = {"ada": 1_000_001, "ben": 1_000_002, "cleo": 1_000_003}
HEADINGS = {1: 0.0, 2: np.pi}  # radians by clip number: to the right, then to the left
SIZE = (640, 288)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path, nargs="?", default=Path(__file__).with_name("clips"))
    parser.add_argument("--seconds", type=float, default=4.0)
    parser.add_argument("--size", type=int, nargs=2, default=SIZE, metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--fps", type=int, default=FPS)
    parser.add_argument("--only", metavar="CLIP", help="render only this clip, such as ada-2")
    options = parser.parse_args()
    options.output_directory.mkdir(parents=True, exist_ok=True)
    for name, person_id in PERSON_IDS.items():
        walker = sample_walkers([person_id], np.random.default_rng(person_id))
        for clip_number, heading in HEADINGS.items():
            if options.only not in (None, f"{name}-{clip_number}"):
                continue
            rng = np.random.default_rng([person_id, clip_number])
            with av.open(options.output_directory / f"{name}-{clip_number}.mp4", "w") as video:
                stream = video.add_stream("libx264", options.fps, {"crf": "24"})
                stream.codec_context.width, stream.codec_context.height = options.size
                for image, _ in render_footage(
                    walker, rng, seconds=options.seconds, heading=heading, size=options.size, fps=options.fps
                ):
                    video.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
                video.mux(stream.encode())


if __name__ == "__main__":
    main()
