"""Runs a command on the Ascend stand-in, as in `python -m stand_ins.ascend onefold doctor`."""

from stand_ins.ascend.stand_in import AscendStandIn

AscendStandIn.run_command_line()
