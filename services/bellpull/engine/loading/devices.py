"""Chooses where stages compute, and says what each place holds and costs."""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from pathlib import Path

from bellpull import _core
from bellpull.engine.loading import machine
from bellpull.engine.loading.weights.checkpoint import Tensor
from bellpull.errors import SetupError

MIB = 1 << 20
OLDEST_CAPABILITY = 75
# Of a GPU's memory, for each stage's logits, graphs and scratch space.
RESERVED_BYTES = 384 * MIB
ACTIVATION_BYTES = 9  # an F32 and an F16, in buffers that may be 50% too large
LIBRARY_VARIABLE = "BELLPULL_CUDA_LIBRARY"
DRIVER_FILES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # the second is WSL's

log = logging.getLogger(__name__)


class UnusableError(SetupError):
    """There is no GPU, or it cannot run this build."""


@dataclass(frozen=True)
class Cpu:
    kernels: str
    name = "cpu"
    experts_in_host = False

    @property
    def numerics(self) -> str:
        return f"cpu-{self.kernels}"

    def __str__(self) -> str:
        return f"the CPU ({self.kernels} kernels)"

    def free_bytes(self) -> int:
        return machine.free_memory()

    def reserved_bytes(self, activations: int) -> int:
        return 0

    def held_bytes(self, tensor: Tensor, held_as: str) -> int:
        return _core.held_bytes(_core.TensorType[held_as], tensor.row_count, tensor.shape[-1])

    def backend(self, threads: int) -> _core.Backend:
        return _core.Backend.cpu(self.kernels, threads)


@dataclass(frozen=True)
class Gpu:
    cuda: _core.Cuda = field(compare=False)
    index: int
    model: str
    capability: int
    total_bytes: int
    experts_in_host: bool = False

    @property
    def name(self) -> str:
        return f"cuda:{self.index}"

    @property
    def numerics(self) -> str:
        """Tensor cores round differently from one generation to the next."""
        return f"cuda-sm{self.capability}"

    def __str__(self) -> str:
        return f"{self.name} ({self.model}, {self.total_bytes // MIB} MiB)"

    def free_bytes(self) -> int:
        if self.capability < OLDEST_CAPABILITY:
            raise UnusableError(
                f"{self} has compute capability {self.capability / 10}, and the least is 7.5"
            )
        try:
            return self.cuda.free_bytes(self.index)
        except RuntimeError as error:
            raise UnusableError(f"{self}: {error}") from None

    def reserved_bytes(self, activations: int) -> int:
        """For a stage whose largest window has this many activations."""
        return RESERVED_BYTES + activations * ACTIVATION_BYTES

    def held_bytes(self, tensor: Tensor, held_as: str) -> int:
        return self.cuda.matrix_bytes(_core.TensorType[held_as], tensor.row_count, tensor.shape[-1])

    def backend(self, threads: int) -> _core.Backend:
        return self.cuda.backend(self.index, threads, self.experts_in_host)


Device = Cpu | Gpu


def choose_cpu(kernels: str | None = None) -> Cpu:
    usable = _core.instruction_sets()
    if kernels is not None and kernels not in usable:
        raise SetupError(
            f"this processor cannot run the {kernels} kernels; use {' or '.join(usable)}"
        )
    return Cpu(kernels or usable[0])


@cache
def _open(library: Path) -> _core.Cuda:
    return _core.Cuda.open(str(library))


def find_gpus(experts_in_host: bool = False) -> list[Gpu]:
    """Raises UnusableError, with the reason, if there is none."""
    built = Path(_core.__file__).with_name("libbellpull_cuda.so")
    named = os.environ.get(LIBRARY_VARIABLE)
    if not named and not built.exists():
        raise UnusableError(
            "Bellpull was built without CUDA; put nvcc 12 or newer on PATH and install from source"
        )
    # Numbers GPUs as nvidia-smi does. CUDA's own order is by its guess at their speed.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    try:
        cuda = _open(Path(named or built))
        found = cuda.gpus()
    except RuntimeError as error:
        raise UnusableError(str(error)) from None
    if not found:
        raise UnusableError("CUDA sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    return [
        Gpu(cuda, index, gpu.name, gpu.capability, gpu.total_bytes, experts_in_host)
        for index, gpu in enumerate(found)
    ]


def parse(text: str, cpu: Cpu, experts_in_host: bool = False) -> list[Device]:
    """One device for all the stages, or one for each."""
    words = re.findall(r"[^,\s]+", text.lower())
    matches = [re.fullmatch(r"cpu|none|(?:cuda|gpu)(?::?([0-9]{1,4}))?", word) for word in words]
    if not matches or not all(matches):
        raise SetupError(
            f"--device is {text!r}; give auto, cpu, cuda, or one for each stage, such as cuda:0,cpu"
        )
    indices = [None if m[0] in ("cpu", "none") else int(m[1] or 0) for m in matches if m]
    wanted = [index for index in indices if index is not None]
    try:
        gpus = find_gpus(experts_in_host) if wanted else []
    except UnusableError as error:
        raise SetupError(f"--device is {text}, but {error}") from None
    if wanted and max(wanted) >= len(gpus):
        raise SetupError(f"--device is {text}, but the GPUs are {', '.join(map(str, gpus))}")
    return [cpu if index is None else gpus[index] for index in indices]


def _gpu_choices(experts_in_host: bool) -> Iterator[list[Device]]:
    """Each GPU alone, the largest first, and then all of them together."""
    if not any(map(Path.exists, DRIVER_FILES)) and LIBRARY_VARIABLE not in os.environ:
        return  # without a driver, CUDA is not even opened
    try:
        gpus = find_gpus(experts_in_host)
    except UnusableError as error:
        log.warning("not using the GPU: %s", error)
        return
    usable: list[Device] = []
    for gpu in sorted(gpus, key=lambda gpu: -gpu.total_bytes):
        try:
            gpu.free_bytes()
        except UnusableError as error:
            log.warning("not using a GPU: %s", error)
            continue
        usable.append(gpu)
        yield [gpu]
    if len(usable) > 1:
        yield usable


def is_auto(text: str) -> bool:
    return text.strip().lower() in ("auto", "")


def choices(text: str, kernels: str | None, experts_in_host: bool) -> Iterator[list[Device]]:
    """What --device allows, best first. Only `auto` allows several, and the last is the CPU."""
    cpu = choose_cpu(kernels)
    if is_auto(text):
        yield from _gpu_choices(experts_in_host)
        yield [cpu]
    else:
        yield parse(text, cpu, experts_in_host)


def numerics(stages: list[tuple[int, Device]]) -> str:
    """The part of a fingerprint that names the arithmetic, by first layers and devices."""
    runs = [next(run) for _, run in groupby(stages, key=lambda stage: stage[1].numerics)]
    return "-".join(f"{device.numerics}{f'@{first}' if first else ''}" for first, device in runs)
