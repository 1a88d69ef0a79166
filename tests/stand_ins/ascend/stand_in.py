"""Builds the Ascend stand-in's CANN: one library under all of CANN's names."""

import functools
import platform
import subprocess

from stand_ins.ascend.fallbacks import with_fallbacks
from stand_ins.ascend.symbols import other_functions
from stand_ins.ascend.wheel import trimmed_wheel, whole_wheel
from stand_ins.stand_in import HERE, StandIn, built, compile_unit, driver_object

_LIBRARIES = "acl_op_compiler acl_tdt_channel ascend_hal ascendcl ge_runner graph hccl nnopbase opapi"


@functools.cache
def _cann():
    folder = HERE / "ascend"
    sources = sorted(folder.glob("*.cpp"))

    def build(home):
        for name in ("compiler", "lib64", "opp", "runtime", "toolkit"):
            (home / name).mkdir()
        others = other_functions(whole_wheel() / "torch_npu", sources)
        command = ["gcc", "-fPIC", "-c", "-o", home / "others.o", "-xc", "-"]
        subprocess.run(command, input=others, text=True, check=True, timeout=600)
        compile_unit(sources, home / "lib64" / "libcann.so", home / "others.o", driver_object(), "-shared")
        for name in _LIBRARIES.split():
            (home / "lib64" / f"lib{name}.so").symlink_to("libcann.so")

    inputs = [*sources, folder / "acl.h", folder / "symbols.py", str(driver_object()), str(whole_wheel())]
    return built("cann", inputs, build)


class AscendStandIn(StandIn):
    """faults.py lists the faults that can be planted."""

    device = "npu"
    shadow = "stand_ins.ascend.shadow"
    shadow_after = "torch_npu"
    card_mib = 65536

    @classmethod
    def why_unavailable(cls):
        return None if platform.system() == "Linux" else "torch-npu is released for Linux only"

    def vendor_environment(self):
        return {
            "PYTHONPATH": trimmed_wheel(),
            "LD_LIBRARY_PATH": _cann() / "lib64",
            "ASCEND_HOME_PATH": _cann(),
            "ASCEND_OPP_PATH": _cann() / "opp",
            "ASCEND_RT_VISIBLE_DEVICES": None,
            "CUDA_VISIBLE_DEVICES": "",
            # OpenMP's threads spin, as does the launch queue's, which few cores cannot afford.
            "OMP_NUM_THREADS": 1,
            "TASK_QUEUE_ENABLE": 0,
        }

    def environment(self, mib=8192, allows=(), as_installed=False, variables=None, **settings):
        """`allows` what CANN 9.1 refuses: "fp32_inputs" for the ops that take 16 bits only, so that a job can
        be compared exactly with the CPU's, and "fp32_states" for the recurrent delta rule.

        `as_installed` imports all of torch_npu, and leaves its launch queue on. No graph can be replayed
        then, since the queue's thread would need the GIL for the values.
        """
        own = {"STAND_IN_ALLOWS": ",".join(allows)} | ({"TASK_QUEUE_ENABLE": None} if as_installed else {})
        environment = super().environment(mib=mib, variables=own | (variables or {}), **settings)
        if (allows or settings.get("faults")) and "ONEFOLD_CACHE" in environment:
            # It is another card, whose kernels earn other verdicts.
            environment["ONEFOLD_CACHE"] += "/" + "-".join([*allows, *settings.get("faults", ())])
        if as_installed:
            paths = environment["PYTHONPATH"]
            environment["PYTHONPATH"] = paths.replace(str(trimmed_wheel()), str(whole_wheel()))
        return environment

    def traces(self):
        return {rank: with_fallbacks(events) for rank, events in super().traces().items()}
