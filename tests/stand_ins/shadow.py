"""Every op goes to the vendor's torch, whose checks run and whose kernels only log. The CPU supplies values.

A graph keeps each op's addresses and host-side arguments as they were, and keeps no tensor alive.
"""

import ctypes
import functools
import os
import re
import sys
import traceback
from ctypes import c_bool, c_char_p, c_int64, c_void_p

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stand_ins import traffic

_NO_WORK = re.compile(r"aten\.((new_)?empty|set_|resize_|record_stream|_unsafe_view|is_pinned|_pin_memory)")
_SEQUENCES = (list, tuple)
_SMALL = 1 << 18  # elements
_ROUTED = 1 << 22  # probabilities of experts, whose ranking decides where a pass sends its tokens
_CPU = torch.device("cpu")
_COMPUTE = ctypes.CFUNCTYPE(ctypes.c_int, c_int64)


def load_driver(name):
    driver = ctypes.CDLL(name)
    driver.stand_in_on_host.argtypes, driver.stand_in_on_host.restype = [c_void_p], c_void_p
    driver.stand_in_is_capturing.argtypes, driver.stand_in_is_capturing.restype = [c_void_p], c_bool
    driver.stand_in_has_values.restype = c_bool
    driver.stand_in_log.argtypes = [c_void_p, c_char_p, c_char_p, c_int64, c_char_p]
    driver.stand_in_log_done.argtypes = [c_char_p, c_int64, c_char_p]
    driver.stand_in_set_shadowed.argtypes = [c_void_p, c_bool]
    driver.stand_in_record_op.argtypes = [c_void_p, c_int64]
    return driver


def mapped(function, tree):
    """Several times faster than torch's tree_map, and an op's arguments nest only in these."""
    if isinstance(tree, _SEQUENCES):
        return [mapped(function, item) for item in tree]
    if isinstance(tree, dict):
        return {key: mapped(function, item) for key, item in tree.items()}
    return function(tree)


def leaves(tree):
    found = []
    mapped(found.append, tree)
    return found


def tensors_in(tree):
    return [leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def by_name(op, args, kwargs):
    return dict(zip(_argument_names(op), args, strict=False)) | kwargs


def gradients_of(function, inputs, gradient):
    """For the formula of a backward op. A mode runs below autograd, which has to be let in again."""
    with torch._C._PreserveDispatchKeyGuard(), torch.enable_grad():
        for key in ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView"):
            torch._C._dispatch_tls_set_dispatch_key_excluded(getattr(torch._C.DispatchKey, key), False)
        inputs = [tensor.detach().float().requires_grad_() for tensor in inputs]
        return torch.autograd.grad(function(*inputs), inputs, gradient.float())


# On a card their means and deviations are in fp32, and on the CPU in the input's dtype.
_WITH_FP32_STATISTICS = (
    torch.ops.aten.native_layer_norm.default,
    torch.ops.aten.native_layer_norm_backward.default,
)


def _in_fp32(op):
    return lambda *args: op(*mapped(lambda x: x.float() if isinstance(x, torch.Tensor) else x, args))


@functools.cache
def _name_of(op):
    return str(op).encode()


@functools.cache
def _argument_names(op):
    return [argument.name for argument in op._schema.arguments]


@functools.cache
def _written_names(op):
    return [argument.name for argument in op._schema.arguments if argument.is_write]


@functools.cache
def _warn(text):
    print("stand-in:", text, file=sys.stderr)


class _Failure:
    """A result that raises its error when torch converts it, which gives C++ an ordinary exception.

    Raised by the mode itself, the error would reach C++ with no text, and stay pending to spoil the next op.
    """

    def __init__(self, error):
        self._error = error

    def _raise(self, *_):
        raise self._error

    __str__ = __len__ = __getitem__ = __iter__ = _raise


class Shadow(TorchDispatchMode):
    """A vendor's subclass names its `device_type` and overrides the public methods that it needs to."""

    device_type: str

    def __init__(self, driver):
        super().__init__()
        self.driver = driver
        self._recorded = []
        self._is_tracing = bool(os.environ.get("STAND_IN_TRACE"))
        self._counts_traffic = os.environ.get("STAND_IN_TRACE") == "traffic"
        self._has_no_work = functools.cache(self.has_no_work)
        self._callback = _COMPUTE(self._replay)
        driver.stand_in_set_compute(self._callback)

    def current_stream(self):
        """The handle by which the driver knows it."""
        raise NotImplementedError

    def formula(self, op):
        """For an op with no CPU kernel: a function of its arguments, as CPU tensors over the device's memory.

        It writes into those that the op writes. Its results may have any dtype, and be fewer than the op's.
        """

    def call_vendor(self, op, args, kwargs):
        return op(*args, **kwargs)

    def drain(self):
        """Returns when the driver has seen all that torch has queued for it. It must not log a wait."""

    def has_no_work(self, op):
        return op.is_view or op.namespace == "c10d" or bool(_NO_WORK.match(str(op)))

    def traffic(self, op, args, kwargs, result):
        """Two lists of bytes, an entry a tensor: read, and written.

        It is asked again at each replay, with tensors that are `on_host`. Without values, only small integer
        tensors may be read.
        """
        given = by_name(op, args, kwargs)
        outputs = tensors_in([given.get(name) for name in _written_names(op)]) or tensors_in(result)
        inputs = [given.get(argument.name) for argument in op._schema.arguments if not argument.is_out]
        return traffic.aten_traffic(op.overloadpacket.__name__, tensors_in(inputs), outputs)

    def is_on_device(self, value):
        if isinstance(value, torch.Tensor):
            return not value.is_cpu and not value.is_meta
        return isinstance(value, torch.device) and value.type == self.device_type

    def on_host(self, value):
        """For a tensor of the device, a CPU tensor over the same address, which does not own it."""
        if not self.is_on_device(value):
            return value
        if isinstance(value, torch.device):
            return _CPU
        if value.numel() == 0:
            return torch.empty(value.shape, dtype=value.dtype)
        storage = value.untyped_storage()
        address = self.driver.stand_in_on_host(storage.data_ptr())
        same = torch._C._construct_storage_from_data_pointer(address, _CPU, storage.nbytes())
        return torch.empty(0, dtype=value.dtype).set_(
            same, value.storage_offset(), value.shape, value.stride()
        )

    def log(self, kind, name, size=0, detail=""):
        if self._is_tracing:
            self.driver.stand_in_log(
                self.current_stream(), kind.encode(), name.encode(), size, detail.encode()
            )

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or the first op would import it

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        try:
            return self._dispatch(op, args, kwargs or {})
        except Exception as error:
            if not any("Tensor" in str(result.type) for result in op._schema.returns):
                print(error, file=sys.stderr)  # torch will only say that the result has the wrong type
            return _Failure(error)

    def _dispatch(self, op, args, kwargs):
        if not self.driver.stand_in_has_values() and self._only_fills_weights(op, args):
            return args[0]
        if self._has_no_work(op) or not any(map(self.is_on_device, leaves((args, kwargs)))):
            return self._poisoned(op, op(*args, **kwargs))

        self.drain()
        stream = self.current_stream()
        if self._is_tracing:
            self.driver.stand_in_log(stream, b"op", _name_of(op), 0, b"")
        is_the_drivers = self._is_plain_copy(op, args)
        self.driver.stand_in_set_shadowed(stream, not is_the_drivers)
        try:
            result = self.call_vendor(op, args, kwargs)
        finally:
            self.drain()
            self.driver.stand_in_set_shadowed(stream, False)

        is_capturing = self.driver.stand_in_is_capturing(stream)
        call = [op, *self._converted(self._frozen if is_capturing else self.on_host, (args, kwargs, result))]
        if is_capturing:
            operands = filter(self.is_on_device, tensors_in((args, kwargs, result)))
            self._recorded.append((call, is_the_drivers, [tensor.data_ptr() for tensor in operands]))
            self.driver.stand_in_record_op(stream, len(self._recorded) - 1)
            return result
        values = self._complete(call, is_the_drivers)
        if self._has_other_shapes(op, result, values):  # it depends on values that the vendor's op lacked
            for tensor, value in zip(tensors_in(result), tensors_in(values), strict=True):
                self.on_host(tensor.resize_(value.shape)).copy_(value)
        return result if tensors_in(result) or values is None else values

    def _frozen(self, value):
        """A launch takes a scalar of the host's by value."""
        is_scalar = isinstance(value, torch.Tensor) and value.dim() == 0 and not self.is_on_device(value)
        return value.clone() if is_scalar else self.on_host(value)

    @staticmethod
    def _converted(convert, tree):
        """One tensor that is given twice stays one object."""
        seen = {}

        def once(value):
            if id(value) not in seen:
                seen[id(value)] = convert(value)
            return seen[id(value)]

        return mapped(once, tree)

    def _replay(self, number):
        call, is_the_drivers, addresses = self._recorded[number]
        if not all(self.driver.stand_in_on_host(address) for address in addresses if address):
            return 1
        try:
            with torch._C._DisableTorchDispatch(), torch.no_grad():
                self._complete(call, is_the_drivers)
        except Exception:
            traceback.print_exc()
            return 1
        return 0

    def _complete(self, call, is_the_drivers):
        op, args, kwargs, _ = call
        values = None
        if not is_the_drivers:
            values = (self._compute if self.driver.stand_in_has_values() else self._guess)(*call)
        if self._counts_traffic:
            read, written = self.traffic(*call)
            detail = traffic.describe(read, written, tensors_in((args, kwargs)))
            self.driver.stand_in_log_done(_name_of(op), sum(read + written), detail.encode())
        elif self._is_tracing:
            self.driver.stand_in_log_done(_name_of(op), 0, b"")
        return values

    def _compute(self, op, args, kwargs, result):
        formula = self.formula(op) or (_in_fp32(op) if op in _WITH_FP32_STATISTICS else None)
        values = (formula or op)(*args, **kwargs)
        for place, value in zip(leaves(result), leaves(values), strict=False):
            if not isinstance(place, torch.Tensor) or value is None or place is value:
                continue
            if formula:
                place.copy_(value.reshape(place.shape))
            elif place.shape == value.shape:
                place.copy_(value)
            if not formula and place.dtype != value.dtype:
                _warn(f"{op} gives {place.dtype}, and on the CPU {value.dtype}")
        return values

    def _guess(self, op, args, kwargs, result):
        """Small integer results steer the host and the gathers, so they are computed, from random floats.

        Other small results are zero, since the host may check that they are finite.
        """
        if result is not None and not tensors_in(result):
            return op(*args, **kwargs)
        given = by_name(op, args, kwargs)
        outputs = tensors_in([result, [given.get(name) for name in _written_names(op)]])
        most = _ROUTED if op.overloadpacket is torch.ops.aten.sort else _SMALL
        is_small = all(tensor.numel() <= most for tensor in tensors_in((args, kwargs, result)))
        if not is_small or all(tensor.is_floating_point() for tensor in outputs):
            for tensor in outputs:
                if tensor.numel() <= _SMALL and tensor.dtype != torch.uint64:
                    tensor.zero_()
            return None

        def random(value):
            is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
            return torch.rand(value.shape).to(value.dtype) if is_float else value

        return self._compute(op, *mapped(random, (args, kwargs)), result)

    def _has_other_shapes(self, op, result, values):
        if values is None or self.formula(op):
            return False
        if isinstance(values, torch.Tensor):
            return result.shape != values.shape
        pairs = zip(tensors_in(result), tensors_in(values), strict=False)
        return any(tensor.shape != value.shape for tensor, value in pairs)

    def _is_plain_copy(self, op, args):
        """Between the host and the device, which the driver does itself, at the time that a card would."""
        if op is not torch.ops.aten.copy_.default or not isinstance(args[1], torch.Tensor):
            return False
        target, source = args[:2]
        is_alike = (target.shape, target.dtype) == (source.shape, source.dtype) and target.dim() > 0
        return (
            is_alike and target.device != source.device and target.is_contiguous() and source.is_contiguous()
        )

    def _only_fills_weights(self, op, args):
        """On the host, where they would be dropped anyway."""
        return op in (torch.ops.aten.normal_.default, torch.ops.aten.copy_.default) and any(
            not self.is_on_device(tensor) and tensor.is_floating_point() and tensor.numel() > _SMALL
            for tensor in tensors_in(args)
        )

    def _poisoned(self, op, result):
        """New memory holds NaN, so that a read before the first write shows."""
        if "empty" not in op.__name__ or not self.is_on_device(result) or not result.numel():
            return result
        size = result.untyped_storage().nbytes()
        is_capturing = self.driver.stand_in_is_capturing(self.current_stream())
        if not is_capturing:
            self.log("allocate", "tensor", size)
        if self.driver.stand_in_has_values() and size <= 1 << 24 and not is_capturing:
            self.drain()
            ctypes.memset(self.driver.stand_in_on_host(result.data_ptr()), 0xFF, size)
        return result
