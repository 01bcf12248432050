"""Imports a checkout of OpenGait, or of a fork such as HiH's or GaitRef's, so that it runs on a CPU.

As a script, it runs the checkout's `main.py` with the remaining arguments: `reference_code.py CHECKOUT ...`.
"""

import inspect
import multiprocessing
import os
import runpy
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

import torch


def find_source_directory(checkout: Path) -> Path:
    """Return the directory of `checkout` that has `main.py`, or exit if there is none."""
    for name in "opengait", "lib":
        if (checkout / name / "main.py").is_file():
            return checkout / name
    sys.exit(f"{checkout} has neither opengait/main.py nor lib/main.py")


def import_model_module(checkout: Path, module_name: str) -> ModuleType:
    """Import `modeling.models.<module_name>`, without the other models and the libraries that they need."""
    source_directory = find_source_directory(checkout)
    inspect.getargspec = inspect.getfullargspec  # GaitRef calls it, and Python 3.11 removed it
    sys.path.insert(0, str(source_directory))
    package = sys.modules["modeling.models"] = ModuleType("modeling.models")
    package.__path__ = [str(source_directory / "modeling/models")]
    module = import_module(f"modeling.models.{module_name}")
    vars(package).update({name: value for name, value in vars(module).items() if isinstance(value, type)})
    return module


def build_model(model_class: type, config: dict) -> torch.nn.Module:
    """Build and initialize the network of `config`. The class's constructor would also load a data set."""
    model = model_class.__new__(model_class)
    torch.nn.Module.__init__(model)
    model.build_network(config["model_cfg"])
    model.init_parameters()
    return model


def redirect_cuda_to_cpu() -> None:
    """Make this process's CUDA calls use the CPU, and join a process group of one."""
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *args, **kwargs: self
    torch.cuda.set_device = lambda device: None
    torch.cuda.device_count = lambda: 1
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    torch.distributed.init_process_group = lambda *args, **kwargs: None


def run_main(checkout: Path, arguments: list[str]) -> None:
    """Run the `main.py` of `checkout` for GaitBase, without `DistributedDataParallel`, which needs a GPU."""
    import_model_module(checkout, "baseline")
    redirect_cuda_to_cpu()
    multiprocessing.set_start_method("fork")  # the default before Python 3.14, which its loader relies on
    load = torch.load
    torch.load = lambda path, map_location: load(path, weights_only=False)
    sys.modules["modeling.base_model"].BaseModel.to = lambda self, device: self
    sys.modules["utils"].get_ddp_module = lambda module, *args: module
    sys.argv[1:] = arguments
    runpy.run_path(str(find_source_directory(checkout) / "main.py"), run_name="__main__")


if __name__ == "__main__":
    run_main(Path(sys.argv[1]), sys.argv[2:])
