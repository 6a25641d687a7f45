"""The onnx package's node tests pass, with its attributes mapped as docs/porting.md says."""

import importlib

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node

import jconv

pytestmark = pytest.mark.integration

AUTO_PADS = {b"SAME_UPPER": "SAME", b"SAME_LOWER": "SAME_LOWER", b"VALID": "VALID"}


def convert_attributes(
    w, *, strides=1, dilations=1, group=1, pads=None, auto_pad=None, kernel_shape=None
):
    assert kernel_shape in (None, list(w.shape[2:]))
    padding = AUTO_PADS.get(auto_pad, np.reshape(pads, (2, -1)).T if pads else 0)
    options = {"stride": strides, "dilation": dilations, "groups": group, "padding": padding}
    return {**options, "layout": "channels_first"}


def run_conv(x, w, bias=None, **attributes):
    return [jconv.conv(x, w, bias, **convert_attributes(w, **attributes))]


def run_conv_transpose(x, w, bias=None, *, output_padding=0, output_shape=None, **attributes):
    options = convert_attributes(w, **attributes)
    if output_shape:
        return [jconv.conv_transpose(x, w, bias, output_shape=output_shape, **options)]
    return [jconv.conv_transpose(x, w, bias, output_padding=output_padding, **options)]


def run_causal_conv(x, w, bias=None, state=None, *, activation=b"none", dilation=1):
    results = jconv.causal_conv1d(
        x.mT, w[:, 0].T, bias, state=None if state is None else state.mT, dilation=dilation,
        activation=None if activation == b"none" else "silu",
    )  # fmt: skip
    return [result.mT for result in results]


def run_conv_integer(x, w, x_zero_point=0, w_zero_point=0, **attributes):
    quants = {
        "x_quant": jconv.Quant(1, x_zero_point),
        "w_quant": jconv.Quant(1, w_zero_point),
        "y_quant": None,
    }
    return [
        jconv.quantized_conv(x, w, **quants, rounding="onnx", **convert_attributes(w, **attributes))
    ]


def run_qlinear_conv(
    x,
    x_scale,
    x_zero_point,
    w,
    w_scale,
    w_zero_point,
    y_scale,
    y_zero_point,
    bias=None,
    **attributes,
):
    y = jconv.quantized_conv(
        x,
        w,
        bias,
        x_quant=jconv.Quant(x_scale, x_zero_point),
        w_quant=jconv.Quant(w_scale, w_zero_point),
        y_quant=jconv.Quant(y_scale, y_zero_point),
        out_dtype=y_zero_point.dtype,
        rounding="onnx",
        **convert_attributes(w, **attributes),
    )
    return [y]


OPERATORS = {
    "Conv": run_conv,
    "ConvTranspose": run_conv_transpose,
    "CausalConvWithState": run_causal_conv,
}
OPERATORS |= {"ConvInteger": run_conv_integer, "QLinearConv": run_qlinear_conv}

# Importing a module generates its cases. The public loader generates every operator's.
for module in ("conv", "convtranspose", "causal_conv_with_state", "convinteger", "qlinearconv"):
    importlib.import_module(f"onnx.backend.test.case.node.{module}")
CASES = {case.name: case for case in node._NodeTestCases if "_expanded" not in case.name}


def test_every_operator_has_cases():
    assert {case.model.graph.node[0].op_type for case in CASES.values()} == set(OPERATORS)


@pytest.mark.parametrize("name", CASES)
def test_node_case_passes(name):
    case = CASES[name]
    (operator,), ((inputs, outputs),) = case.model.graph.node, case.data_sets
    inputs_by_name = {value.name: array for value, array in zip(case.model.graph.input, inputs)}
    attributes = {
        attribute.name: onnx.helper.get_attribute_value(attribute)
        for attribute in operator.attribute
    }
    results = OPERATORS[operator.op_type](*map(inputs_by_name.get, operator.input), **attributes)
    for actual, expected in zip(results, outputs, strict=True):
        np.testing.assert_allclose(actual, expected, case.rtol, case.atol, strict=True)
