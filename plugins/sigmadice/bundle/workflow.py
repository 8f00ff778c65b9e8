"""Finding the MONAI workflow that is evaluating a config.

MONAI gives a config's expressions no reference to their workflow, but stored configs call functions, such as
`settings.check()`, that need its parser. So the call stack is searched for a method of a `ConfigWorkflow`.
"""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING

from sigmadice.errors import InputError

if TYPE_CHECKING:
    from monai.bundle import ConfigWorkflow


def find_running_workflow() -> ConfigWorkflow | None:
    """Find the workflow that is evaluating the caller.

    Returns:
        The innermost `ConfigWorkflow` with a method on this thread's call stack, or None.
    """
    from monai.bundle import ConfigWorkflow  # Commands that only read configs must not import torch.

    frame = inspect.currentframe()
    while frame is not None:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(instance := frame.f_locals.get("self"), ConfigWorkflow):
            return instance
        frame = frame.f_back
    return None


def get_running_workflow() -> ConfigWorkflow:
    """Get the running workflow, for callers that cannot work without one.

    Returns:
        The result of `find_running_workflow`.

    Raises:
        InputError: if no workflow is running.
    """
    workflow = find_running_workflow()
    if workflow is None:
        raise InputError("this config must be run with `python -m monai.bundle run`")
    return workflow
