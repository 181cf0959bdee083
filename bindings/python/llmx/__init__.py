"""Runs language models, with `load`; and fast LayerNorm and RMSNorm for PyTorch, which only those need."""

import importlib
import sys
from typing import TYPE_CHECKING

from llmx.model import Model, Reply, load

__version__ = "0.1.0"
__all__ = ["LayerNorm", "RMSNorm", "backends", "fused_add_layer_norm", "fused_add_rms_norm", "layer_norm", "rms_norm"]
__all__ += ["Model", "Reply", "load"]

# PyTorch takes seconds to import. Unless the program has it already, the norms wait until one is asked for.
if TYPE_CHECKING or sys.modules.get("torch"):
    from llmx._library import backends
    from llmx.functional import fused_add_layer_norm, fused_add_rms_norm, layer_norm, rms_norm
    from llmx.modules import LayerNorm, RMSNorm
else:

    def __getattr__(name: str) -> object:
        if name in (*__all__, "functional", "modules"):
            try:
                importlib.import_module("torch")
            except ImportError as error:
                raise ImportError(f"llmx.{name} needs PyTorch 2.11 or later: pip install torch") from error
            for module in ("_library", "functional", "modules"):
                names = vars(importlib.import_module(f"llmx.{module}"))
                globals().update({public: names[public] for public in __all__ if public in names})
            return globals()[name]
        raise AttributeError(f"module 'llmx' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
