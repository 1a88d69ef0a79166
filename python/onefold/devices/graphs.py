"""CUDA's and Ascend's graphs, for the engine's decode steps. src/device/graph.h describes each method."""

import functools
from collections.abc import Callable
from typing import Any

import torch


@functools.cache
def _capture_stream(device: str, _index: int) -> Any:
    """One for good, since the libraries keep a workspace for each stream that they meet."""
    return getattr(torch, device).Stream()


class CudaGraph:
    def __init__(self) -> None:
        self.graph = torch.cuda.CUDAGraph()
        self.settings: dict[str, Any] = {}

    def replay(self, _host_lengths: list[list[int]]) -> None:
        self.graph.replay()


class AscendGraph:
    """Each attention op of a replay waits until an update has given it the step's lengths."""

    def __init__(self) -> None:
        self.graph = torch.npu.NPUGraph()
        self.settings: dict[str, Any] = {"auto_dispatch_capture": True}
        self._ends = [torch.npu.Event(), torch.npu.Event()]

    def replay(self, host_lengths: list[list[int]]) -> None:
        self.graph.replay()
        self._ends.reverse()
        self._ends[0].record()
        # An update rewrites the ops themselves, which the replay before may have yet to run.
        self._ends[1].synchronize()
        self.graph.update(cpu_update_input=[{"actual_seq_lengths_kv": lengths} for lengths in host_lengths])


class GraphPool:
    def __init__(self, device: str) -> None:
        self._device = device
        self._module = getattr(torch, device)
        self._handle = self._module.graph_pool_handle()

    def capture(self, work: Callable[[], None]) -> CudaGraph | AscendGraph:
        graph = CudaGraph() if self._device == "cuda" else AscendGraph()
        stream = _capture_stream(self._device, self._module.current_device())
        try:
            # Other threads, which save checkpoints and watch collectives, go on meanwhile.
            with self._module.graph(
                graph.graph, self._handle, stream, capture_error_mode="thread_local", **graph.settings
            ):
                work()
        except RuntimeError as error:
            # Ending a broken capture fails too, and says less than what broke it.
            first: BaseException = error
            while (earlier := first.__cause__ or first.__context__) is not None:
                first = earlier
            raise RuntimeError(str(first)) from None
        return graph
