"""TensorBoard events and profiler traces."""

import json
from pathlib import Path
from typing import Any

import torch


class Tracking:
    def __init__(self) -> None:
        self._writer: Any = None
        self._profiler: Any = None

    def open_tensorboard(self, folder: Path, first_step: int) -> None:
        from tensorboardX import SummaryWriter

        # purge_step hides the steps that an interrupted run took after its last checkpoint.
        self._writer = SummaryWriter(str(folder), purge_step=first_step, flush_secs=10)

    def track(self, metrics: str) -> None:
        if self._writer is None:
            return
        values = json.loads(metrics)
        step = values.pop("step")
        for name, value in values.items():
            if value is not None:
                self._writer.add_scalar(name.replace("@", "_at_"), value, step)

    def start_profile(self) -> None:
        self._profiler = torch.profiler.profile(record_shapes=True, acc_events=True)
        self._profiler.start()

    def stop_profile(self, trace: Path) -> None:
        profiler, self._profiler = self._profiler, None
        profiler.stop()
        trace.parent.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(trace))

    def end_tracking(self) -> None:
        if self._profiler is not None:
            self._profiler.stop()
        if self._writer is not None:
            self._writer.close()
