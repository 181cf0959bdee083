"""Runs language models, with `load`; and fast LayerNorm and RMSNorm for PyTorch, which only those need."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from llmx.model import Model, Reply, load

__version__ = "0.1.0"
__all__ = ["LayerNorm", "RMSNorm", "backends", "fused_add_layer_norm", "fused_add_rms_norm", "layer_norm", "rms_norm"]
__all__ += ["Model", "Reply", "load"]

# Importing the norms registers llmx::norm, which a saved graph needs, so that cannot wait for their first use.
if TYPE_CHECKING or find_spec("torch"):
    from llmx._library import backends
    from llmx.functional import fused_add_layer_norm, fused_add_rms_norm, layer_norm, rms_norm
    from llmx.modules import LayerNorm, RMSNorm
else:

    def __getattr__(name: str) -> object:
        if name in __all__:
            raise ImportError(f"llmx.{name} needs PyTorch 2.11 or later: pip install torch")
        raise AttributeError(f"module 'llmx' has no attribute {name!r}")
