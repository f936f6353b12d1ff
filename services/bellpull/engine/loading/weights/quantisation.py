"""What a folder's `quantization_config` says about its weights."""

import re
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec

from bellpull.errors import SetupError

Length = Annotated[int, msgspec.Meta(gt=0, le=1 << 24)]
Bits = Literal[4, 8]


class Fp8(msgspec.Struct):
    weight_block_size: tuple[Length, Length] | None = None
    expert_dtype: Literal["fp8"] = "fp8"


class Awq(msgspec.Struct):
    bits: Literal[4]
    group_size: int = 128
    version: Literal["gemm", "GEMM"] = "gemm"
    format: Literal["gemm", "GEMM"] = "gemm"  # a later name of the same


class _GptqOverride(msgspec.Struct):
    bits: Bits | None = None
    sym: bool = True
    desc_act: bool = False


class Gptq(msgspec.Struct):
    bits: Bits
    group_size: int = 128
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False  # the groups stay in order, even with `desc_act`
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    format: Literal["gptq", "gptq_v2"] = "gptq"  # a later name of the same
    is_marlin_format: bool = False
    pack_dtype: Literal["int32"] = "int32"
    dynamic: dict[str, _GptqOverride] = {}  # other settings for some matrices

    def __post_init__(self) -> None:
        if self.is_marlin_format:
            raise ValueError("`is_marlin_format` is set")
        # Either way is right for every matrix; it only costs memory where it is not needed.
        self.sym &= all(own.sym for own in self.dynamic.values())
        self.desc_act |= any(own.desc_act for own in self.dynamic.values())


class CompressedWeights(msgspec.Struct):
    num_bits: Bits = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    group_size: int | None = None
    block_structure: tuple[Length, Length] | None = None

    def __post_init__(self) -> None:
        if (self.type, self.num_bits) == ("float", 4):
            raise ValueError("its weights are floats of 4 bits")


class _Group(msgspec.Struct):
    targets: list[str] = []
    weights: CompressedWeights | None = None

    def closeness(self, module: str) -> int:
        """A module's own name comes before a pattern, and that before the name of a class."""
        patterns = [target[3:] for target in self.targets if target.startswith("re:")]
        if module in self.targets:
            return 3
        with suppress(re.error):
            if any(re.match(pattern, module) for pattern in patterns):
                return 2
        return int(any(target.isidentifier() for target in self.targets))


class _Sparsity(msgspec.Struct):
    format: Literal["dense"] = "dense"


class _TransformPlace(msgspec.Struct):
    # Elsewhere, a rotation is not part of the stored weights, and would have to be computed.
    location: Literal["weight_input", "weight_output"]


class _Transform(msgspec.Struct):
    apply: list[_TransformPlace] = []


class _Transforms(msgspec.Struct):
    config_groups: dict[str, _Transform] = {}


class CompressedTensors(msgspec.Struct):
    format: Literal[
        "dense",
        "float-quantized",
        "int-quantized",
        "naive-quantized",
        "pack-quantized",
        "mixed-precision",
    ] = "dense"
    config_groups: dict[str, _Group] = {}
    sparsity_config: _Sparsity | None = None
    transform_config: _Transforms | None = None

    def weights_of(self, module: str) -> CompressedWeights:
        groups = [group for group in reversed(self.config_groups.values()) if group.weights]
        closest = max(groups, key=lambda group: group.closeness(module), default=_Group())
        return closest.weights or CompressedWeights()


Quantisation = Fp8 | Awq | Gptq | CompressedTensors
_METHODS: dict[str, type[Quantisation]] = {
    "fp8": Fp8,
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
}
_FIX = "use a GGUF file, or the original folder with --quantize"


def _read(model: object, config: object) -> Quantisation | None:
    given = config.get("quantization_config") if isinstance(config, dict) else None
    if not isinstance(given, dict) or not given or given.get("quant_method") == "mxfp4":
        return None
    # ModelOpt names its algorithm, and MLX only its bits.
    method = str(given.get("quant_method") or given.get("quant_algo") or given)[:40]
    if method not in _METHODS or method != given.get("quant_method"):
        raise SetupError(
            f"{model} is quantised for another program ({method!r}), which is not supported; {_FIX}"
        )
    stated = {key: value for key, value in given.items() if value is not None}
    try:
        return msgspec.convert(stated, _METHODS[method])
    except msgspec.ValidationError as error:
        raise SetupError(
            f"{model} has a kind of {method!r} that is not supported ({error}); {_FIX}"
        ) from None


def check_quantisation(model: object, config: object) -> None:
    """Refuses a config.json, or its `text_config`, whose weights cannot be read."""
    _read(model, config)


def read_quantisation(model: object, config: dict[str, Any]) -> Quantisation | None:
    """None for floats, for gpt-oss's MXFP4, and for a GGUF file's metadata."""
    return _read(model, config) or _read(model, config.get("text_config"))
