"""Times the start of torch_xla's runtime, under the launcher.

The runtime starts inside the first call that needs a device, and keeps no record of how long that took. So the
functions through which trainers get there are timed, and are put back as soon as it runs.
"""

import functools
from collections.abc import Callable
from time import perf_counter
from typing import Any

_MAY_START_IT = (
    *("_init_computation_client", "_xla_get_default_device", "_xla_get_default_device_ordinal"),
    *("_xla_set_default_device", "_xla_get_devices", "_xla_get_all_devices", "_xla_real_devices"),
    *("_xla_get_runtime_devices", "_xla_get_all_runtime_devices", "_xla_get_all_device_attributes"),
    *("_xla_num_devices", "_xla_num_runtime_devices", "_xla_num_global_devices"),
    *("_xla_get_process_index", "_xla_get_num_processes"),
)

seconds: float | None = None  # once it has been seen to start


def time_the_start(torch_xla: Any) -> None:
    native = torch_xla._XLAC
    is_started = getattr(native, "_xla_runtime_is_initialized", None)
    if is_started is None or is_started():
        return
    own = {name: getattr(native, name) for name in _MAY_START_IT if hasattr(native, name)}
    timed: dict[str, object] = {}

    def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        global seconds
        was_started, began = is_started(), perf_counter()
        result = function(*args, **kwargs)
        if is_started():
            seconds = seconds if was_started else perf_counter() - began
            for name, original in own.items():
                if getattr(native, name) is timed[name]:
                    setattr(native, name, original)
        return result

    for name, function in own.items():
        timed[name] = functools.partial(call, function)
        setattr(native, name, timed[name])
