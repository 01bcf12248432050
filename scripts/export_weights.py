#!/usr/bin/env python3
"""Save a training run's model in weights/, in float16. Calibrate it afterwards with `thresholds.py fit`."""

import argparse

from gaitcli.zoo import modelfile

DESCRIPTIONS = {
    "hih-m": "Compact HiH-M, by CASIA-B's protocol: silhouettes, guided by keypoints.",
    "hih-s": "Compact HiH-S: silhouettes only.",
    "gaitref": "Compact GaitRef: silhouettes and refined skeletons.",
}
TERMS = (
    "Research and personal use only: it owes its weights or thresholds to CASIA-B and CASIA-C (Institute of "
    "Automation, Chinese Academy of Sciences), TUM-IITKGP (TU München, IIT Kharagpur){}, KTH and PETS09 "
    "(University of Reading)."
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("name", choices=modelfile.SHIPPED_MODELS)
    args = parser.parse_args()
    path = modelfile.locate_model(args.run)
    metadata = modelfile.read_metadata(path)
    credit = ", KinectGait (Andersson and Araujo)" if metadata["training"]["recipe"].get("ancestors") else ""
    metadata |= {"description": DESCRIPTIONS[args.name], "terms": TERMS.format(credit)}
    network, template = modelfile.load_network(path), modelfile.load_template(path)
    modelfile.save_network(modelfile.get_shipped_path(args.name), network, metadata, template, half=True)


if __name__ == "__main__":
    main()
