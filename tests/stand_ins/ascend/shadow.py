"""Enters the NPU's shadow."""

import inspect
import os
import re

import torch
import torch_npu

from stand_ins.ascend import faults, traffic
from stand_ins.ascend.formulas import formula_of
from stand_ins.ascend.formulas.limits import require
from stand_ins.shadow import Shadow, by_name, leaves, load_driver

# The first two only size what a graph keeps for attention.
_NO_WORK = re.compile(r"npu\.(_npu_\w+_(get_max_workspace|infer_output)|get_npu_format)")
_HAS_QUEUE = os.environ.get("TASK_QUEUE_ENABLE") != "0"
_COPIES = ("_to_copy", "copy_", "to")
_WITHOUT_BFLOAT16 = ("cumsum", "histc", "logsumexp")


class AscendShadow(Shadow):
    device_type = "npu"

    def current_stream(self):
        torch_npu.npu._lazy_init()
        return torch_npu._C._npu_getCurrentRawStreamNoWait(torch_npu._C._npu_getDevice())

    def drain(self):
        if _HAS_QUEUE and torch_npu.npu.is_initialized():
            torch_npu._C._npu_getCurrentRawStream(torch_npu._C._npu_getDevice())

    def formula(self, op):
        return formula_of(op)

    def has_no_work(self, op):
        return super().has_no_work(op) or bool(_NO_WORK.match(str(op)))

    def call_vendor(self, op, args, kwargs):
        name = op.overloadpacket.__name__
        faults.before(name)
        self._check(name, args, kwargs)
        result = op(*args, **kwargs)
        if name == "npu_recurrent_gated_delta_rule":  # Its result is bfloat16, even where fp32 is allowed.
            return result.new_empty(result.shape, dtype=args[2].dtype)
        return result

    def traffic(self, op, args, kwargs, result):
        count = vars(traffic).get(op.overloadpacket.__name__) if op.namespace == "npu" else None
        return (count and count(**by_name(op, args, kwargs))) or super().traffic(op, args, kwargs, result)

    def _guess(self, op, args, kwargs, result):
        """The rows may be many, but their routing depends only on their experts."""
        if op is not torch.ops.npu.npu_moe_init_routing_v2.default:
            return super()._guess(op, args, kwargs, result)
        return self._compute(op, [args[0][:, :0], *args[1:]], kwargs, [None, *result[1:]])

    def _check(self, name, args, kwargs):
        """What torch_npu would let pass with a warning, or leave to CANN."""
        for value in leaves((args, kwargs)):
            if isinstance(value, torch.Tensor) and value.is_cpu:
                require(value.dim() == 0 or name in _COPIES, f"{name} has tensors on two devices")
            elif getattr(value, "dtype", value) is torch.float64:
                require(False, "there is no float64 on the device")
        if name in _WITHOUT_BFLOAT16:
            require(args[0].dtype != torch.bfloat16, f"{name} is not documented for bfloat16")
        if name == "topk":
            require(all(args[4:]), "topk is always sorted")


def _spare_graphs_dynamo():
    """The vendor's mode for captures would import it, for two seconds, only to switch it off."""
    mode = torch_npu.npu.graphs._GraphDispatchMode
    mode.__torch_dispatch__ = inspect.unwrap(mode.__torch_dispatch__)


_spare_graphs_dynamo()
torch_npu.__version__ = faults.claimed_version(torch_npu.__version__)
AscendShadow(load_driver("libascendcl.so")).__enter__()
