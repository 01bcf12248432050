"""Third-party detection, segmentation and pose networks, behind the interfaces in `base`.

The `*_network` modules import torch. They are loaded only to compile a network or to run it on a GPU.
"""
