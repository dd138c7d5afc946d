"""A user's module behind graphs that do not guard its attributes."""

import torch
from torch import nn

from quant.execute.runtime import Runtime
from quant.options import LoadOptions
from quant.runners.module import ModuleRunner


class GrowingTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.arange(4.0)[:, None].repeat(1, 2)

    def forward(self, x):
        if self.table.shape[1] < len(x):
            self.table = torch.arange(4.0)[:, None].repeat(1, len(x))
        return x + self.table[:, : len(x)].T


def test_a_table_that_one_bucket_resizes_is_not_misread_by_another():
    runner = ModuleRunner(GrowingTable(), Runtime(LoadOptions(backend="native")), [2, 4])
    for rows in (2, 4, 2, 4):
        assert runner(torch.zeros(rows, 4))[0].tolist() == [[0, 1, 2, 3]] * rows
