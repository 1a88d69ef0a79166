"""Runs a command on the CUDA stand-in, as in `python -m stand_ins.cuda onefold doctor`."""

from stand_ins.cuda.stand_in import CudaStandIn

CudaStandIn.run_command_line()
