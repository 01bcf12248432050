"""A decorator that adds the `Gait` constructor's options to a command and passes it the instance."""

import functools
import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import Any

from gaitcli.cli import options

Command = Callable[..., None]

# The option type and default value of each parameter.
_GAIT_OPTIONS: dict[str, tuple[Any, Any]] = {
    "gallery": (options.GalleryOption, None),
    "model": (options.ModelOption, None),
    "false_name_rate": (options.FalseNameRateOption, 0.01),
    "rotate": (options.RotateOption, 0),
    "profile": (options.ProfileOption, None),
    "detector": (options.DetectorOption, None),
    "segmenter": (options.SegmenterOption, None),
    "pose": (options.PoseOption, None),
    "device": (options.DeviceOption, None),
    "no_cache": (options.NoCacheOption, False),
}
# Keeps the instance alive until process exit, which frees its networks much faster than destructors do.
_retained_instances: list[object] = []


def inject_gait(*excluded: str) -> Callable[[Command], Command]:
    """Return a decorator that replaces a command's first parameter with the options that configure `Gait`.

    Args:
        excluded: The keys of `_GAIT_OPTIONS` that the command does not accept.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run_with_gait(**arguments: Any) -> None:
            from gaitcli import Gait

            settings = {name: arguments.pop(name) for name in _GAIT_OPTIONS if name in arguments}
            gait = Gait(cache=not settings.pop("no_cache", False), **settings)
            _retained_instances[:] = [gait]
            command(gait, **arguments)

        gait_parameters = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=option, default=default)
            for name, (option, default) in _GAIT_OPTIONS.items()
            if name not in excluded
        ]
        signature = inspect.signature(command, annotation_format=Format.FORWARDREF)  # `Gait` is not imported
        parameters = [*list(signature.parameters.values())[1:], *gait_parameters]
        run_with_gait.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_with_gait.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run_with_gait

    return decorate
