"""The onnx package's own LayerNormalization and RMSNormalization cases, at its own tolerances."""

import functools

import numpy as np
import pytest
import torch

import llmx
from dev.test.python.norm_support import each_device, kernels_only
from llmx._library import LAYER

onnx = pytest.importorskip("onnx")


@functools.cache
def all_cases():
    # Importing a case module registers its cases; collecting every operator's takes many seconds.
    from onnx.backend.test.case import node
    from onnx.backend.test.case.node import layernormalization, rmsnormalization  # noqa: F401

    return node._NodeTestCases


@each_device
@pytest.mark.parametrize("operator", ["LayerNormalization", "RMSNormalization"])
def test_onnx_cases(device, operator):
    cases = [case for case in all_cases() if [node.op_type for node in case.model.graph.node] == [operator]]
    assert len(cases) >= 19
    for case in cases:
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in case.model.graph.node[0].attribute}
        axis, eps = attributes.get("axis", -1), attributes.get("epsilon", 1e-5)
        for inputs, expected in case.data_sets:
            x, *params = (torch.tensor(array, device=device) for array in inputs)
            shape = x.shape[axis:]
            with kernels_only():
                function = llmx.rms_norm if operator == "RMSNormalization" else llmx.layer_norm
                results = [function(x, shape, *params, eps=eps)]
            if operator == "LayerNormalization":
                rstd, mean = torch.ops.llmx.norm(x, None, *params, LAYER, shape.numel(), eps)[2]
                results += [mean, rstd]
            for got, want in zip(results, expected, strict=True):
                np.testing.assert_allclose(got.cpu().reshape(want.shape), want, case.rtol, case.atol, err_msg=case.name)
