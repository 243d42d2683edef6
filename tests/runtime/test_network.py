import torch
from torch import nn
from toy_models import Wrapped

from toughen.runtime.network import ExecutionOptions, accepts_channels_last


def test_accepts_channels_last_model_flattening_by_view_returns_false():
    x = torch.rand(2, 3, 8, 8)
    assert accepts_channels_last(Wrapped(nn.Conv2d(3, 4, 3), after=lambda z: z.flatten(1)), x)
    assert not accepts_channels_last(Wrapped(nn.Conv2d(3, 4, 3), after=lambda z: z.view(2, -1)), x)


def test_execution_options_record_has_format_1_keys():
    record = {"precision": "bfloat16", "channels_last": True, "compile": False, "capture": True}
    options = ExecutionOptions(precision="bfloat16", channels_last=True, capture=True)
    assert options.to_record() == record
    assert ExecutionOptions.from_record(record) == options


def test_execution_options_record_without_capture_disables_it():
    record = {"precision": "float32", "channels_last": False, "compile": True}
    assert ExecutionOptions.from_record(record) == ExecutionOptions(compile=True)
