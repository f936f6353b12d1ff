"""What PyTorch does on the same GPU: its ceilings, and transformers on the same weights at BF16."""

import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from benchmarks.gpu.core import UNTIMED
from benchmarks.gpu.model import BLOCK_BYTES, EPSILON, ROPE_BASE, Shape


class Ceilings(NamedTuple):
    bytes_per_s: float
    flops: float


def _seconds(work: Callable[[], object], device: str, calls: int = 1) -> float:
    """The median of ten rounds, after some that warm up."""
    ends = []
    for _ in range(UNTIMED + 10):
        for _ in range(calls):
            work()
        torch.get_device_module(device).synchronize()
        ends.append(time.perf_counter())
    return statistics.median(b - a for a, b in pairwise(ends[UNTIMED - 1 :])) / calls


def measure_ceilings(side: int, device: str) -> Ceilings:
    """A copy, counting the bytes read and written, and a product of random square matrices."""
    source = torch.randn(8, side, side, device=device)
    target = torch.empty_like(source)
    a, b = source[:2].bfloat16()
    copy_s = _seconds(lambda: target.copy_(source), device, calls=4)
    return Ceilings(2 * source.nbytes / copy_s, 2 * side**3 / _seconds(lambda: a @ b, device, 4))


def _weights_of(tensor: gguf.ReaderTensor, head_size: int, device: str) -> torch.Tensor:
    data = torch.tensor(tensor.data, device=device)
    if data.ndim == 1:
        return data
    blocks = data.view(len(data), -1, BLOCK_BYTES)
    scales = blocks[..., :2].contiguous().view(torch.float16).float()
    weights = (blocks[..., 2:].view(torch.int8) * scales).flatten(1)
    if not tensor.name.endswith(("attn_q.weight", "attn_k.weight")):
        return weights
    # GGUF puts the two rows that RoPE turns together side by side.
    return weights.view(-1, head_size // 2, 2, weights.shape[1]).transpose(1, 2).flatten(0, 2)


class Reference:
    @torch.no_grad()
    def __init__(self, path: Path, s: Shape, device: str) -> None:
        config = transformers.AutoConfig.for_model(
            "llama",
            **{"num_hidden_layers": s.layers, "hidden_size": s.width, "vocab_size": s.vocabulary},
            **{"num_attention_heads": s.heads, "num_key_value_heads": s.kv_heads},
            **{"intermediate_size": s.hidden, "rms_norm_eps": EPSILON, "rope_theta": ROPE_BASE},
            **{"eos_token_id": None, "pad_token_id": 0},
        )
        models: Any = transformers.AutoModelForCausalLM
        with torch.device(device):
            self._model = models.from_config(config, dtype=torch.bfloat16).eval()
        self._device = device
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, s.layers)
        stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        for name, parameter in self._model.named_parameters():
            tensor = stored[names.get_name(name, try_suffixes=(".weight",)) or name]
            parameter.copy_(_weights_of(tensor, s.width // s.heads, device))

    @torch.no_grad()
    def logits(self, prompt: list[int]) -> NDArray[np.float32]:
        logits = self._model(torch.tensor([prompt], device=self._device)).logits[0]
        return np.asarray(logits.float().cpu())

    @torch.no_grad()
    def prefill_s(self, prompt: list[int]) -> float:
        tokens = torch.tensor([prompt], device=self._device)
        return _seconds(lambda: self._model(tokens, logits_to_keep=1), self._device)

    def step_s(self, prompts: list[list[int]], steps: int) -> float:
        """With a static cache, for which it compiles its step into CUDA graphs."""
        ends: list[float] = []

        def note(tokens: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            tokens[0, -1].item()  # waits for the step
            ends.append(time.perf_counter())
            return torch.zeros(len(prompts), dtype=torch.bool, device=self._device)

        self._model.generate(
            torch.tensor(prompts, device=self._device),
            max_new_tokens=steps,
            do_sample=False,
            cache_implementation="static",
            stopping_criteria=[note],
        )
        return statistics.median(b - a for a, b in pairwise(ends[UNTIMED:]))
