import subprocess
import sys

from tests.clips import get_clip_path

SCRIPT = """
import multiprocessing, sys, gaitcli
inherited = gaitcli.Gait(cache=False, device="cpu")

def count_embeddings(create_new):
    try:
        return len((gaitcli.Gait(cache=False, device="cpu") if create_new else inherited).embed(sys.argv[1]))
    except gaitcli.UsageError as error:
        return error

def run_in_child(create_new):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(count_embeddings, [create_new]).get(200)

print(run_in_child(True), count_embeddings(False), run_in_child(True), run_in_child(False), sep="\\n")
"""


def test_fork_after_inference_raises_instead_of_hanging():
    command = [sys.executable, "-c", SCRIPT, get_clip_path("cleo", 1)]
    early_child, parent, *late_children = subprocess.check_output(command, text=True).splitlines()
    assert early_child == parent == "1"
    assert ["spawn" in message for message in late_children] == [True, True]
