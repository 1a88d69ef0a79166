"""The vendor's ops, from its documents: their formulas and their limits.

A formula is named as its op, and takes by name those arguments that it simulates. The others must be left at
the defaults of the wheel's schema, unless it takes `**` too.
"""

import functools
import inspect

from stand_ins.ascend import faults
from stand_ins.ascend.formulas import attention, delta_rule, experts, layers, sampling
from stand_ins.ascend.formulas.limits import require
from stand_ins.shadow import by_name

_MODULES = (attention, delta_rule, experts, layers, sampling)
_PLACES = ("out", "workspace")


@functools.cache
def formula_of(op):
    """None for an op of ATen that the CPU has too."""
    name = op.overloadpacket.__name__
    function = next((getattr(module, name) for module in _MODULES if name in vars(module)), None)
    if function is None:
        require(op.namespace != "npu", f"there is no formula for {name}")
        return None
    parameters = inspect.getfullargspec(function)
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    written = [argument.name for argument in op._schema.arguments if argument.is_write]

    def formula(*args, **kwargs):
        given = by_name(op, args, kwargs)
        for key in () if parameters.varkw else given.keys() - {*parameters.args, *_PLACES}:
            require(_is_default(given[key], defaults[key]), f"{name}: {key}={given[key]} is not simulated")
        values = function(**{key: given.get(key, defaults[key]) for key in parameters.args})
        faults.after(name, [given[key] for key in written if key not in _PLACES], values)
        return values

    return formula


def _is_default(value, default):
    return value is None or (default is None and isinstance(value, list) and not value) or value == default
