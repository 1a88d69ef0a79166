"""The bytes of device memory that an op reads and writes."""

import math
import re

_GATHERS = re.compile(r"index_select|gather|embedding|index")
_SCATTERS = re.compile(r"(index_copy|index_add|index_put|_index_put_impl|scatter|scatter_add)_")
_ONLY_WRITE = re.compile(r"copy_|zero_|fill_")
_READ_NOTHING = re.compile(r"new_\w+|\w+_like")


def size_of(tensor):
    """A dimension that is only expanded takes no memory."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not size)
    return tensor.element_size() * math.prod(sizes)


def aten_traffic(name, inputs, outputs):
    """Two lists of bytes, an entry a tensor: read, and written. `inputs` has those changed in place too."""
    if _GATHERS.fullmatch(name):
        return [size_of(outputs[0]), *map(size_of, inputs[1:])], [size_of(outputs[0])]
    if _SCATTERS.fullmatch(name):
        rows = size_of(inputs[-1])
        return [*map(size_of, inputs[1:]), *[rows] * ("add" in name)], [rows]
    if name in ("cat", "stack"):  # the parts make one pass
        return [sum(map(size_of, inputs))], [size_of(outputs[0])]
    if _READ_NOTHING.fullmatch(name):
        inputs = []
    elif _ONLY_WRITE.fullmatch(name):
        inputs = inputs[1:]
    return [*map(size_of, inputs)], [*map(size_of, outputs)]


def describe(read, written, operands):
    """As in `read=64,32 written=32 operands=bfloat16[4,8];bfloat16[2,8]`."""
    shapes = (f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}".replace(" ", "") for x in operands)
    return (
        f"read={','.join(map(str, read))} written={','.join(map(str, written))} operands={';'.join(shapes)}"
    )


def parse(detail):
    """What `describe` was given, with each operand as its shape. All are empty for any other text."""
    fields = dict(re.findall(r"\b(read|written|operands)=(\S*)", detail))
    read, written = (_numbers(fields.get(name, "")) for name in ("read", "written"))
    return read, written, [_numbers(sizes) for sizes in re.findall(r"\[(.*?)\]", fields.get("operands", ""))]


def _numbers(text):
    return [int(number) for number in text.split(",") if number]
