"""Runs the cases of graphs and pinned memory on CUDA."""

import ctypes

import torch

from stand_ins.graph_cases import a_wait_inside_a_capture, captured, case, print_outcomes

case(a_wait_inside_a_capture)


@case
def a_pageable_copy_inside_a_capture():
    """torch refuses its own, so this goes to the runtime."""
    source = torch.ones(2)
    x = source.cuda()

    def copy():
        stream = torch.cuda.current_stream().cuda_stream
        arguments = x.data_ptr(), source.data_ptr(), x.nbytes, 0, stream
        ctypes.CDLL(None).cudaMemcpyAsync(*map(ctypes.c_void_p, arguments))

    captured(copy)


print_outcomes()
