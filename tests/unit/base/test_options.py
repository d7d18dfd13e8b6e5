import json
import math

import pytest

from xla_callbacks import Profiler, Thresholds
from xla_callbacks.base.options import FLAGS_VARIABLE, resolve


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"profiling_steps": -1}, "profiling_steps must be a whole number of at least 0, not -1"),
        ({"profiling_warmup_steps": 2.5}, "profiling_warmup_steps must be a whole number"),
        ({"profiling_steps": True}, "profiling_steps must be a whole number"),
        ({"throughput_window_steps": 0}, "throughput_window_steps must be a whole number of at least 1"),
        ({"profiling_step": 3}, "unknown option profiling_step.*profiling_steps"),
        ({"profiling_every_steps": 2}, "windows would overlap"),
        ({"profiling_max_traces": 1}, "profiling_max_traces must be a whole number of at least 2"),
        ({"profiling_ranks": "first"}, "profiling_ranks must be 'hosts', 'all' or a list"),
        ({"profiling_dir": ""}, "profiling_dir must be a path"),
        ({"profiling_silence": ["host_sinc"]}, "host_sinc.*host_sync"),
        ({"throughput_flops_per_token": math.nan}, "throughput_flops_per_token must be a positive number"),
        ({"throughput_flops_per_token": 1, "throughput_flops_per_sample": 1}, "not both"),
        ({"batch_size_fn": 32}, "batch_size_fn must be a function"),
        ({"thresholds": {"stall_second": 1}}, "unknown threshold stall_second.*stall_seconds"),
        ({"log_fn": "print"}, "log_fn must be a function"),
        ({"start_step": -1}, "start_step must be a whole number"),
    ],
)
def test_a_bad_option_fails_at_construction_and_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        Profiler(**options)


@pytest.mark.parametrize("limits", [{"stall_seconds": -1}, {"bound_fraction": 20}, {"batch_shapes": math.nan}])
def test_a_bad_threshold_is_named(limits):
    with pytest.raises(ValueError, match=next(iter(limits))):
        Thresholds(**limits)


def test_a_flag_beats_a_keyword_which_beats_the_environment():
    names = ("profiling_steps", "profiling_warmup_steps", "throughput_window_steps")
    environ = {f"XLA_CALLBACKS_{name.upper()}": " 1 " for name in names} | {FLAGS_VARIABLE: json.dumps({names[0]: 3})}
    options = resolve({names[0]: 2, names[1]: 2, names[2]: None}, environ)
    assert [getattr(options, name) for name in names] == [3, 2, 1]


@pytest.mark.parametrize("variable", ["XLA_CALLBACKS_PROFILING_STEPS", "XLA_CALLBACKS_PROFILING_STEP"])
def test_a_bad_variable_is_named_as_it_was_spelt(variable):
    with pytest.raises(ValueError, match=variable):
        resolve({}, {variable: "many"})


@pytest.mark.parametrize("given", ["4,0", "[0, 4]", [4, 0, 4], ("0", "4")])
def test_ranks_read_the_same_however_they_are_written(given):
    assert resolve({"profiling_ranks": given}, {}).profiling_ranks == (0, 4)


@pytest.mark.parametrize("name", ["VERSION", "HOME", "REF", "SERVICE_PORT", "BATCH_SIZE"])
def test_a_variable_that_is_no_option_is_left_alone(name):
    assert resolve({}, {f"XLA_CALLBACKS_{name}": "1"}) == resolve({}, {})


@pytest.mark.parametrize(
    "name", ["PROFILING_ON", "THROUGHPUT_X", "PROFILE_DIR", "PROFLING_STEPS", "profiling_steps", "THRESHOLDS"]
)
def test_a_variable_that_was_meant_as_an_option_is_refused(name):
    with pytest.raises(ValueError, match=f"unknown environment variable XLA_CALLBACKS_{name}"):
        resolve({}, {f"XLA_CALLBACKS_{name}": "1"})
