"""The rules, by subject. Each module beside this one adds those that it defines."""

import importlib
import pkgutil

from rknn_legalize.rewrite.rules import RuleSet

_SUBJECTS = sorted(module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg)
RULES = RuleSet.of_modules(importlib.import_module(f"{__name__}.{name}") for name in _SUBJECTS)
