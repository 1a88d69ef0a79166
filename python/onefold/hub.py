"""Models and adapters from the Hugging Face hub."""

import sys
from pathlib import Path

from onefold.errors import RefusedError

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_WEIGHTS = ["model*.safetensors", "adapter_model.safetensors"]
_OTHER_FORMATS = ["onnx/*", "original/*", "runs/*", "checkpoint-*"]


def download(repository: str, with_weights: bool) -> Path:
    """Uses the cached copy where the hub cannot be reached."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()

    patterns = _SMALL_FILES + _WEIGHTS if with_weights else _SMALL_FILES
    try:
        return Path(snapshot_download(repository, allow_patterns=patterns, ignore_patterns=_OTHER_FORMATS))
    except Exception as error:  # The hub's client passes on those of its HTTP library.
        reason = str(error).strip().partition("\n")[0]
        raise RefusedError(
            f"the hub did not give it ({reason}); check the name, the network and any HF_TOKEN"
        ) from None
