"""The torch-npu wheel that goes with the installed torch, kept apart from the environment's packages."""

import os
import shutil
import subprocess
import sys
from importlib import metadata

from stand_ins.stand_in import built

# These serve torch.compile, DTensor and FSDP, and take nine tenths of the import's three seconds.
_UNUSED_MODULES = [
    "_init/patches/distributed_patches.py",
    "_init/registry/dynamo.py",
    "_op_plugin_docs.py",
    "asd/asd.py",
    "distributed/tensor/__init__.py",
    "npu/deterministic.py",
    "npu/npugraph_ex/__init__.py",
    "op_plugin/meta/_meta_registrations.py",
    "utils/_dynamo.py",
    "utils/_graph_tree.py",
    "utils/_inductor.py",
    "utils/_npu_meta_registration.py",
]
_EMPTY_MODULE = """
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Nothing()

class _Nothing:
    def __call__(self, *args, **kwargs): pass
    def __getattr__(self, name): return __getattr__(name)
"""


def whole_wheel():
    """A folder for PYTHONPATH."""
    wanted = f"torch-npu=={metadata.version('torch').partition('+')[0]}"
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", wanted, "--target"]
    inputs = [wanted, sys.implementation.cache_tag]
    return built("torch-npu", inputs, lambda to: subprocess.run([*command, to], check=True, timeout=600))


def trimmed_wheel():
    """The same, but quicker to import."""
    whole = whole_wheel()

    def build(folder):
        ignore = shutil.ignore_patterns(".complete")
        shutil.copytree(whole, folder, ignore=ignore, copy_function=os.link, dirs_exist_ok=True)
        for path in (folder / "torch_npu" / name for name in _UNUSED_MODULES):
            path.unlink()
            path.write_text(_EMPTY_MODULE)

    return built("torch-npu-trimmed", [whole.name, _EMPTY_MODULE, *_UNUSED_MODULES], build)
