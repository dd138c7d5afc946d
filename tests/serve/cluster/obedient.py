"""A user's module that waits, dies or hangs when its input says so, and notes each batch."""

import os
import time
from pathlib import Path

import torch

ECHO, WAIT, DIE, HANG_ONCE, LOSE_DEVICE_ONCE = range(5)


def _sticky_error(*args):
    raise RuntimeError("CUDA error: unspecified launch failure")


@torch.library.custom_op("warmserve_tests::obey", mutates_args=())
def obey(rows: torch.Tensor, folder: str) -> torch.Tensor:
    """Each row is (command, value)."""
    commands = rows[:, 0].tolist()
    with Path(folder, "batches").open("a") as file:
        print(*dict.fromkeys(int(value) for value in rows[:, 1].tolist()), file=file)
    if DIE in commands:
        os._exit(1)
    if LOSE_DEVICE_ONCE in commands and not Path(folder, "lost").exists():
        Path(folder, "lost").touch()
        torch.cpu.synchronize = _sticky_error
    torch.cpu.synchronize()
    while WAIT in commands and not Path(folder, "go").exists():
        time.sleep(0.01)
    if HANG_ONCE in commands and not Path(folder, "hung").exists():
        Path(folder, "hung").touch()
        time.sleep(3600)
    return rows[:, 1:].clone()


obey.register_fake(lambda rows, folder: rows[:, 1:].clone())


class Obedient(torch.nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        print("built by its factory", flush=True)

    def forward(self, rows):
        return obey(rows, self.folder)
