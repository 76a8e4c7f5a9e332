"""Advice without what the user has done already."""

import re

from rknn_legalize.options import Options

_FLAG = re.compile(r"--[a-z][a-z\d-]*")
_BETWEEN_ALTERNATIVES = re.compile(r"(; |, or )")


def _flags_in_effect(options: Options) -> set[str]:
    """Not those that could be given again with other values."""
    is_deployed, has_data = bool(options.deploy), options.data is not None
    in_effect = {
        "--deploy": is_deployed,
        "--confirm": options.builds,
        "--data": has_data,
        "--host-head": options.host_head or is_deployed,
        "--host-tail": options.host_tail or is_deployed,
        "--split-outputs": options.split_outputs or is_deployed,
        "--approximate": options.approximate,
        "--tune-int8": options.tune_int8 or options.keeps_build,
    }
    return {flag for flag, is_given in in_effect.items() if is_given}


def still_open(advice: str, options: Options) -> str:
    """An alternative is left out if each flag that it names is in effect."""
    given, kept = _flags_in_effect(options), ""
    first, *rest = _BETWEEN_ALTERNATIVES.split(advice)
    for separator, alternative in zip(["", *rest[::2]], [first, *rest[1::2]], strict=True):
        flags = set(_FLAG.findall(alternative))
        if not flags or not flags <= given:
            kept += (separator if kept else "") + alternative
    return kept
