"""User-defined networks and losses, which are referenced as `package.module:Class`.

Only a reference that the user supplies is imported. A model file's reference selects among imported modules.
"""

import os
import pkgutil
import sys
from dataclasses import is_dataclass
from typing import Any

from gaitcli.errors import UsageError

NETWORKS_VARIABLE = "GAIT_NETWORKS"


def is_class_reference(name: str) -> bool:
    """Return whether `name` refers to a user's class instead of a built-in architecture."""
    return ":" in name


def import_class(reference: str, base_class: type, parameters: tuple[str, ...] = ()) -> Any:
    """Import the subclass of `base_class` that the user's `reference` names.

    Raises:
        UsageError: The import fails or yields another object. The error has `parameters`.
    """
    try:
        value = pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, ValueError) as error:
        message = (
            f"cannot import {reference} ({error}): expected package.module:Class, installed or on PYTHONPATH"
        )
        raise UsageError(message, parameters=parameters) from error
    if not (isinstance(value, type) and issubclass(value, base_class)):
        message = f"{reference} must be a subclass of {base_class.__module__}.{base_class.__name__}"
        raise UsageError(message, parameters=parameters)
    return value


def import_network_class(reference: str, parameters: tuple[str, ...] = ()) -> Any:
    """Call `import_class` for a `GaitNetwork`, and check that a model file can describe the class."""
    from gaitcli.models.network import GaitNetwork

    network_class = import_class(reference, GaitNetwork, parameters)
    if not is_dataclass(getattr(network_class, "config_class", None)):
        raise UsageError(f"{reference}.config_class must be a dataclass", parameters=parameters)
    return network_class


def find_network_class(reference: str) -> Any:
    """Return the class of a model file's `reference`, after importing those that `NETWORKS_VARIABLE` lists.

    Raises:
        UsageError: No imported module has that `GaitNetwork`, or an entry of the variable is invalid.
    """
    from gaitcli.models.network import GaitNetwork

    for entry in os.environ.get(NETWORKS_VARIABLE, "").replace(",", " ").split():
        import_network_class(entry)
    module_name, _, class_name = reference.partition(":")
    # `getattr` on the class name would run a lazy module's `__getattr__`, which may import code.
    value = getattr(sys.modules.get(module_name), "__dict__", {}).get(class_name)
    if not (isinstance(value, type) and issubclass(value, GaitNetwork)):
        raise UsageError(
            f"the model needs the network class {reference}, which is not imported: if you trust that code, "
            f"add it to the environment variable {NETWORKS_VARIABLE}"
        )
    return value
