"""Fast LayerNorm and RMSNorm for PyTorch, on CPU and CUDA tensors, with PyTorch's own arguments."""

from llmx._library import backends
from llmx.functional import fused_add_layer_norm, fused_add_rms_norm, layer_norm, rms_norm
from llmx.modules import LayerNorm, RMSNorm

__version__ = "0.1.0"
__all__ = ["LayerNorm", "RMSNorm", "backends", "fused_add_layer_norm", "fused_add_rms_norm", "layer_norm", "rms_norm"]
