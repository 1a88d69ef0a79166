"""Builds the CUDA stand-in's libcuda, which is loaded before every other library."""

import functools
import shutil
from pathlib import Path

from stand_ins.stand_in import HERE, ROOT, StandIn, built, compile_unit, driver_object

_FOLDER = HERE / "cuda"


def _toolkit_headers():
    return Path(shutil.which("nvcc")).resolve().parents[1] / "include"


def _own_kernels_object():
    """By itself, since it takes far longer to compile than the rest."""
    inputs = [
        *sorted(_FOLDER.glob("own_*")),
        *sorted((HERE / "driver").glob("*.h")),
        *sorted((ROOT / "src/backends/cuda/device").glob("*.h")),
        *sorted((ROOT / "tests/cuda_emulation").glob("*.h")),
        ROOT / "src/ops/noise_hash.h",
    ]

    def build(folder):
        compile_unit([_FOLDER / "own_kernels.cpp"], folder / "own.o", "-c", f"-I{ROOT / 'src'}")

    return built("cuda-kernels", inputs, build) / "own.o"


@functools.cache
def _library():
    sources = [path for path in sorted(_FOLDER.glob("*.cpp")) if path.stem != "own_kernels"]
    objects = [str(driver_object()), str(_own_kernels_object())]
    flags = ["-shared", "-Wl,-soname,libcuda.so.1", "-isystem", _toolkit_headers()]

    def build(folder):
        compile_unit(sources, folder / "libcuda.so.1", *objects, *flags)

    return built("cuda", [*sources, _FOLDER / "card.h", *objects], build) / "libcuda.so.1"


class CudaStandIn(StandIn):
    device = "cuda"
    shadow = "stand_ins.cuda.shadow"
    card_mib = 80000

    @classmethod
    def why_unavailable(cls):
        if shutil.which("nvcc") is None:
            return "the CUDA stand-in needs the CUDA toolkit, and nvcc is not on PATH"
        import torch

        if not (torch.version.cuda or "").startswith("13."):
            return "the CUDA stand-in needs a build of torch for CUDA 13"
        return None

    def vendor_environment(self):
        return {
            "LD_PRELOAD": _library(),
            "CUDA_VISIBLE_DEVICES": None,
            # Where torch keeps the kernels that it compiles as it runs.
            "PYTORCH_KERNEL_CACHE_PATH": _library().parent,
        }
