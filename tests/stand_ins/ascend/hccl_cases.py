"""Uses and misuses of HCCL, for two processes. Prints what each returns or raises, as JSON."""

import json
import os

import torch
import torch.distributed as dist
from torch_npu._C._distributed_c10d import ProcessGroupHCCL

from stand_ins.graph_cases import captured, ones, outcome_of

RANK = int(os.environ["RANK"])
STORE = dist.FileStore(f"{os.environ['STAND_IN_FOLDER']}/store", 2)


def new_group(name):
    options = ProcessGroupHCCL.Options()
    options.global_ranks_in_group, options.group_id = [0, 1], name
    return ProcessGroupHCCL(dist.PrefixStore(name, STORE), RANK, 2, options)


def a_sum_in_a_graph(group):
    x = ones()
    group.allreduce([ones()]).wait()  # which makes the communicator
    graph = captured(lambda: group.allreduce([x]).wait())
    seen = [x.tolist()]
    for _ in range(2):
        graph.replay()
        seen.append(x.tolist())
    return seen


def a_sum_of_float64(group):
    group.allreduce([ones().view(torch.float64)])


def both_send_first(group):
    (group.recv if RANK else group.send)([ones()], 1 - RANK, 0).wait()
    os.environ["STAND_IN_SECONDS"] = "1"
    group.send([ones()], 1 - RANK, 0).wait()


def a_rank_never_comes(group):
    os.environ["HCCL_CONNECT_TIMEOUT"] = "1"
    if RANK == 0:
        group.allreduce([ones()])


os.environ |= {"HCCL_HOST_SOCKET_PORT_RANGE": "auto", "HCCL_NPU_SOCKET_PORT_RANGE": "auto"}
torch.npu.set_device(RANK)
cases = (a_sum_in_a_graph, a_sum_of_float64, both_send_first, a_rank_never_comes)
groups = {case: new_group(case.__name__) for case in cases}
print(json.dumps({case.__name__: outcome_of(lambda case=case: case(groups[case])) for case in cases}))
