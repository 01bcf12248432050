import os
import shutil
import subprocess
import sys
import zipfile

from gaitcli.zoo.modelfile import SHIPPED_MODELS
from tests.clips import REPOSITORY


def test_wheel_contains_one_complete_package_that_loads_its_models(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        REPOSITORY, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    )
    for link in [path for path in source.rglob("*") if path.is_symlink()]:  # Simulate a Windows checkout.
        target = link.readlink()
        link.unlink()
        link.write_text(str(target))
    build = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*build, "-w", tmp_path, source], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["gaitcli"]
    for directory, subdirectories, files in os.walk(REPOSITORY / "gaitcli", followlinks=True):
        subdirectories[:] = [name for name in subdirectories if name != "__pycache__"]
        assert set(files) <= set(os.listdir(site / os.path.relpath(directory, REPOSITORY)))  # noqa: PTH208

    code = "from gaitcli.zoo.modelfile import *\n"
    code += "for p in map(locate_model, SHIPPED_MODELS): load_network(p); print(p)"
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=site, check=True, capture_output=True, text=True
    )
    assert process.stdout.count(str(site)) == len(SHIPPED_MODELS)


def test_example_clips_can_be_rendered(tmp_path):
    script = REPOSITORY / "examples" / "render_clips.py"
    subprocess.run([sys.executable, script, tmp_path, "--seconds", "0.08"], check=True)
    assert {path.name for path in tmp_path.iterdir()} == {
        path.name for path in script.with_name("clips").iterdir()
    }
