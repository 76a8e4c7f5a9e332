"""The keys of the toolkit's `config`, and what they change for a target."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rknn_legalize.errors import UsageError, unknown
from rknn_legalize.targets import Target
from rknn_legalize.targets.chips import FAMILIES

# By the signature of each release. Its log names `disable_rules` when one of its rules fails.
_KEYS = frozenset(
    """mean_values std_values quantized_dtype quantized_algorithm quantized_method target_platform
    quantized_hybrid_level quant_img_RGB2BGR float_dtype optimization_level custom_string
    remove_weight compress_weight inputs_yuv_fmt single_core_mode dynamic_input model_pruning
    op_target quantize_weight remove_reshape sparse_infer enable_flash_attention
    auto_hybrid_cos_thresh auto_hybrid_euc_thresh disable_rules""".split()
)
_NEWER_KEYS = {
    "2.5.0": "mini_rknn memory_plan_strategy compute_order compiler_control_file".split()
}
PLAIN = "w8a8"
_QUANTIZING = FAMILIES.keys() - {"rk2118"}
# By the API reference and by builds: each type's families, and whose layers it has.
_TYPES = {
    PLAIN: (_QUANTIZING, "int8"),
    "w16a16i_dfp": (_QUANTIZING - {"rv1103b"}, "int8"),
    "w16a16i": ({"rv1106"}, "int8"),
    "w8a16": ({"rk3562"}, "fp16"),
    "w4a16": ({"rk3576"}, "fp16"),
}
_OLDER_NAMES = {"asymmetric_quantized-8": PLAIN}
_GONE = {"2.5.0": ("w16a16i",)}


def configured(target: Target, config: Mapping[str, Any], precision: str | None) -> Target:
    """`precision` is the user's own, if one was given."""
    keys = _KEYS.union(_NEWER_KEYS.get(target.toolkit, ()))
    for key in config.keys() - keys:
        raise unknown(f"key of rknn-toolkit2 {target.toolkit}'s config", key, keys)
    if (platform := str(config.get("target_platform", target.platform))).lower() != target.platform:
        raise UsageError(
            f"--config has target_platform={platform}, and --platform is {target.platform}"
        )
    if "quantized_dtype" not in config:
        return target
    name = _OLDER_NAMES.get(str(config["quantized_dtype"]), str(config["quantized_dtype"]))
    known = _TYPES.keys() - _GONE.get(target.toolkit, ())
    if name not in known:
        raise unknown("quantized_dtype", name, known)
    families, layers = _TYPES[name]
    if target.family not in families:
        raise UsageError(f"{target.platform} cannot be built with quantized_dtype={name}")
    if precision and (name, target.precision) != (PLAIN, "int8"):
        raise UsageError(f"--config has quantized_dtype={name}, and --precision is {precision}")
    return target if name == PLAIN else replace(target, precision=layers, quantization=name)
