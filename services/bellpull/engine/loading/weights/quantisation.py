"""What a folder's `quantization_config` says about its weights."""

from bellpull.errors import SetupError


def check_quantisation(model: object, config: object) -> None:
    """Refuses a config.json, or its `text_config`, whose weights cannot be read."""
    given = config.get("quantization_config") if isinstance(config, dict) else None
    if not isinstance(given, dict) or not given or given.get("quant_method") == "mxfp4":
        return
    # ModelOpt names its algorithm, and MLX only its bits.
    method = given.get("quant_method") or given.get("quant_algo") or given
    raise SetupError(
        f"{model} is quantised for another program ({str(method)[:40]!r}), which is not "
        "supported; use a GGUF file, or the original folder with --quantize"
    )
