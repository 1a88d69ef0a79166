import functools
import os
import shutil

import pytest

# The tests compare in fp32 on the CPU. test_cuda.py starts processes that see the GPU.
VISIBLE_GPUS = os.environ.get("CUDA_VISIBLE_DEVICES")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# Tests share the cores, and a thread that spins would hold up the one that it waits for.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import transformers  # noqa: E402

from callers import make_caller  # noqa: E402
from helpers import make_model, ragged_rows, write_rows  # noqa: E402
from oracles import OPTIMIZER, TEMPERATURE  # noqa: E402
from pictures import make_seeing_model  # noqa: E402
from processes import make_two_hosts, starter  # noqa: E402
from stand_ins.ascend.stand_in import AscendStandIn  # noqa: E402
from stand_ins.cuda.stand_in import CudaStandIn  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["ONEFOLD_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    return functools.cache(lambda family: make_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    return functools.cache(lambda family: make_seeing_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def model(model_of):
    return model_of("qwen3")


@pytest.fixture(scope="session")
def caller_of(tmp_path_factory):
    return functools.cache(lambda family: make_caller(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def caller(caller_of):
    return caller_of("qwen3")


@pytest.fixture
def own_model(model, tmp_path):
    """A copy that the test may damage."""
    return shutil.copytree(model, tmp_path / "model")


@pytest.fixture
def dataset(tmp_path):
    return write_rows(tmp_path / "train.jsonl", ragged_rows([9, 31, 4, 17, 22, 12]))


@pytest.fixture
def prompts(tmp_path):
    rows = [{"prompt": f"Question {index}" + " and then" * index, "label": index} for index in range(7)]
    return write_rows(tmp_path / "prompts.jsonl", rows)


@pytest.fixture
def reward_file(tmp_path):
    """A reward that varies within every group, and is neither 0 nor 1."""
    path = tmp_path / "reward.py"
    path.write_text(
        "def varied(completions, completion_ids):\n"
        "    return [sum(ids) % 97 / 31 for ids in completion_ids]\n"
    )
    return f"{path}:varied"


@pytest.fixture
def grpo_options(model, prompts, reward_file, tmp_path):
    return {
        "model": model,
        "prompt_data": prompts,
        "custom_rm_path": reward_file,
        "output_dir": tmp_path / "run",
        "num_rollout": 2,
        "rollout_batch_size": 3,
        "n_samples_per_prompt": 4,
        "rollout_max_response_len": 12,
        "reward_workers": 1,
        "save_rollouts": True,
    }


@pytest.fixture
def exact_options(grpo_options, own_model):
    """For a run that an oracle follows. With many stop tokens, so that answers differ in length."""
    transformers.GenerationConfig(eos_token_id=list(range(30))).save_pretrained(own_model)
    return grpo_options | OPTIMIZER | {"model": own_model, "rollout_temperature": TEMPERATURE}


@pytest.fixture(scope="session")
def gpu_environment():
    environment = dict(os.environ) | {"CUDA_VISIBLE_DEVICES": VISIBLE_GPUS}
    return {name: value for name, value in environment.items() if value is not None}


@pytest.fixture
def npu(tmp_path):
    if reason := AscendStandIn.why_unavailable():
        pytest.skip(reason)
    return AscendStandIn(tmp_path / "ascend")


@pytest.fixture
def cuda(tmp_path):
    if reason := CudaStandIn.why_unavailable():
        pytest.skip(reason)
    return CudaStandIn(tmp_path / "cuda")


@pytest.fixture
def start():
    with starter() as start:
        yield start


@pytest.fixture
def two_hosts(start):
    return make_two_hosts(start)
