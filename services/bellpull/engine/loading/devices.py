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
from bellpull_schemas.stages import StageOffer

MIB = 1 << 20
OLDEST_CAPABILITY = 75
# Of a GPU's memory, for each stage's logits, graphs and scratch space.
RESERVED_BYTES = 512 * MIB
ACTIVATION_BYTES = 9  # an F32 and an F16, in buffers that may be 50% too large
LIBRARY_VARIABLE = "BELLPULL_CUDA_LIBRARY"
DRIVER_FILES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))  # the second is WSL's

log = logging.getLogger(__name__)


class UnusableError(SetupError):
    """There is no GPU, or it cannot run this build."""


def cpu_bytes(tensor: Tensor, held_as: str) -> int:
    """An expert cache has the CPU's layout on every device."""
    return _core.held_bytes(_core.TensorType[held_as], tensor.row_count, tensor.shape[-1])


@dataclass(frozen=True)
class Cpu:
    kernels: str
    name = "cpu"
    is_gpu = False

    @property
    def numerics(self) -> str:
        return f"cpu-{self.kernels}"

    @property
    def cached_numerics(self) -> str:
        """With an expert cache."""
        return self.numerics

    def __str__(self) -> str:
        return f"the CPU ({self.kernels} kernels)"

    def free_bytes(self) -> int:
        return machine.free_memory()

    def reserved_bytes(self, activations: int) -> int:
        return 0

    def held_bytes(self, tensor: Tensor, held_as: str) -> int:
        return cpu_bytes(tensor, held_as)

    def backend(self, threads: int, share: _core.ThreadShare) -> _core.Backend:
        return _core.Backend.cpu(self.kernels, threads, share)


@dataclass(frozen=True)
class Gpu:
    cuda: _core.Cuda = field(compare=False)
    index: int
    model: str
    capability: int
    multiprocessors: int
    total_bytes: int
    host: Cpu  # which computes the misses of an expert cache
    is_gpu = True

    @property
    def name(self) -> str:
        return f"cuda:{self.index}"

    @property
    def numerics(self) -> str:
        """Tensor cores round differently from one generation to the next."""
        return f"cuda-sm{self.capability}"

    @property
    def cached_numerics(self) -> str:
        """Cached experts have the CPU's bits, whichever of the two computes them."""
        return f"{self.numerics}+moe-{self.host.kernels}"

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

    def backend(self, threads: int, share: _core.ThreadShare) -> _core.Backend:
        """Its threads load weights and compute missed experts. They are not shared."""
        return self.cuda.backend(self.index, threads, self.host.kernels)


def matrix_key(tensor: Tensor, held_as: str) -> str:
    return f"{held_as} {tensor.row_count} {tensor.shape[-1]}"


@dataclass(frozen=True, eq=False)
class Remote:
    """A device of a `bellpull stage`. Until one is found, it is a CPU with endless memory."""

    stand_in: Cpu
    offer: StageOffer | None = None
    name = "remote"

    @property
    def is_gpu(self) -> bool:
        return self.offer is not None and self.offer.hardware.is_gpu

    @property
    def numerics(self) -> str:
        return self.offer.hardware.numerics if self.offer else self.name

    @property
    def cached_numerics(self) -> str:
        return (self.offer and self.offer.hardware.cached_numerics) or self.numerics

    def __str__(self) -> str:
        offer = self.offer
        return (
            f"{offer.stage} on {offer.host}: {offer.hardware.description}" if offer else self.name
        )

    def free_bytes(self) -> int:
        return self.offer.hardware.free_bytes if self.offer else 1 << 60

    def reserved_bytes(self, activations: int) -> int:
        return self.is_gpu * (RESERVED_BYTES + activations * ACTIVATION_BYTES)

    def held_bytes(self, tensor: Tensor, held_as: str) -> int:
        if self.offer is None:
            return self.stand_in.held_bytes(tensor, held_as)
        return self.offer.hardware.matrix_bytes[matrix_key(tensor, held_as)]


Device = Cpu | Gpu | Remote


def _words(text: str) -> list[str]:
    return re.findall(r"[^,\s]+", text.lower())


def names_remote(text: str) -> bool:
    return Remote.name in _words(text)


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


def find_gpus(host: Cpu | None = None) -> list[Gpu]:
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
    host = host or choose_cpu()
    return [
        Gpu(cuda, index, gpu.name, gpu.capability, gpu.multiprocessors, gpu.total_bytes, host)
        for index, gpu in enumerate(found)
    ]


def parse(text: str, cpu: Cpu) -> list[Device]:
    """One device for all the stages, or one for each."""
    words = _words(text)
    pattern = r"cpu|none|remote|((?:cuda|gpu)(?::?([0-9]{1,4}))?)"
    matches = [found for word in words if (found := re.fullmatch(pattern, word))]
    if not words or len(matches) < len(words):
        raise SetupError(
            f"--device is {text!r}; give auto, cpu, cuda, or one for each stage, such as "
            "cuda:0,cpu or cpu,remote"
        )
    wanted = [int(found[2] or 0) for found in matches if found[1]]
    try:
        gpus = find_gpus(cpu) if wanted else []
    except UnusableError as error:
        raise SetupError(f"--device is {text}, but {error}") from None
    if wanted and max(wanted) >= len(gpus):
        raise SetupError(f"--device is {text}, but the GPUs are {', '.join(map(str, gpus))}")

    def device(found: re.Match[str]) -> Device:
        if found[1]:
            return gpus[int(found[2] or 0)]
        return Remote(cpu) if found[0] == Remote.name else cpu

    return [device(found) for found in matches]


def _gpu_choices(cpu: Cpu) -> Iterator[list[Device]]:
    """Each GPU alone, the largest first, and then all of them together."""
    if not any(map(Path.exists, DRIVER_FILES)) and LIBRARY_VARIABLE not in os.environ:
        return  # without a driver, CUDA is not even opened
    try:
        gpus = find_gpus(cpu)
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


def choices(text: str, kernels: str | None) -> Iterator[list[Device]]:
    """What --device allows, best first. Only `auto` allows several, and the last is the CPU."""
    cpu = choose_cpu(kernels)
    if is_auto(text):
        yield from _gpu_choices(cpu)
        yield [cpu]
    else:
        yield parse(text, cpu)


def offered(text: str, kernels: str | None) -> list[Device]:
    """What a stage offers: with `auto`, every GPU, or else the CPU.

    It passes over `remote`, so that an engine and its stages can share one file of settings.
    """
    cpu, own = choose_cpu(kernels), ",".join(w for w in _words(text) if w != Remote.name)
    if not is_auto(own):
        return parse(own, cpu)
    return max(_gpu_choices(cpu), key=len, default=[cpu])


def numerics(firsts: list[int], by_stage: list[str]) -> str:
    """The part of a fingerprint that names the arithmetic, from each stage's first layer on."""
    runs = [next(run) for _, run in groupby(zip(firsts, by_stage, strict=True), lambda s: s[1])]
    return "-".join(f"{name}{f'@{first}' if first else ''}" for first, name in runs)
