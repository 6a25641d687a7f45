"""Quantized 2-D convolutions as LiteRT models: a baseline for speed, and the tests' oracle."""

from __future__ import annotations

from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from jconv import Quant

KERNEL_SETS = {
    "reference": OpResolverType.BUILTIN_REF,
    "optimized": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "XNNPACK": OpResolverType.BUILTIN,
}
ACTIVATIONS = [None, "relu", "relu1", "relu6"]  # indexed by LiteRT's activation code

_OPERATOR_CODES = [schema.BuiltinOperator.CONV_2D, schema.BuiltinOperator.DEPTHWISE_CONV_2D]


class _AlignedBuffer(schema.BufferT):
    """A buffer with 16-byte alignment, which the generated serializer omits."""

    def Pack(self, builder: flatbuffers.Builder) -> int:
        builder.Prep(16, np.size(self.data))
        return super().Pack(builder)


def _get_tensor_type(dtype: np.dtype) -> int:
    return getattr(schema.TensorType, dtype.name.upper())


class SequentialModelBuilder:
    """Builds a chain of convolutions on an input like ``x``, which is quantized by ``x_quant``."""

    def __init__(self, x: np.ndarray, x_quant: Quant | None) -> None:
        self._tensors: list[schema.TensorT] = []
        self._operators: list[schema.OperatorT] = []
        self._buffers = [schema.BufferT()]  # buffer 0 denotes a tensor without constant data
        self._output, self._output_quant = x, x_quant
        self._output_index = self._add_tensor(x, x_quant)

    def _add_tensor(
        self, array: np.ndarray, quant: Quant | None, is_constant: bool = False, axis: int = 0
    ) -> int:
        """Add a tensor like ``array``, with per-channel scales along ``axis``; return its index."""
        tensor = schema.TensorT(list(array.shape), _get_tensor_type(array.dtype))
        if is_constant:
            tensor.buffer = len(self._buffers)
            self._buffers.append(_AlignedBuffer(np.frombuffer(array.tobytes(), np.uint8)))
        if quant is not None:
            scales, zero_points = np.broadcast_arrays(
                np.ravel(quant.scale), np.int64(quant.zero_point)
            )
            tensor.quantization = schema.QuantizationParametersT(
                scale=scales.copy(),
                zeroPoint=zero_points.copy(),
                quantizedDimension=axis if len(scales) > 1 else 0,
            )
        self._tensors.append(tensor)
        return len(self._tensors) - 1

    def add_conv(
        self,
        w: np.ndarray,
        bias: np.ndarray,
        *,
        w_quant: Quant,
        y_quant: Quant | None,
        activation: str | None = None,
        stride: tuple[int, ...] = (1, 1),
        padding: str = "SAME",
        dilation: tuple[int, ...] = (1, 1),
        groups: int = 1,
    ) -> None:
        """Append a layer, given the arguments of ``jconv.quantized_conv`` in NHWC and HWIO."""
        x, x_quant = self._output, self._output_quant
        is_depthwise = groups > 1 and groups == x.shape[-1]
        if is_depthwise:
            w, out_channel_axis = w.transpose(2, 0, 1, 3), 3
            options_type = schema.BuiltinOptions.DepthwiseConv2DOptions
            options = schema.DepthwiseConv2DOptionsT(depthMultiplier=len(bias) // groups)
        else:
            w, out_channel_axis = w.transpose(3, 0, 1, 2), 0
            options_type = schema.BuiltinOptions.Conv2DOptions
            options = schema.Conv2DOptionsT()
            if x.dtype == np.int16:
                options.quantizedBiasType = _get_tensor_type(bias.dtype)
        options.padding = getattr(schema.Padding, padding)
        options.strideH, options.strideW = stride
        options.dilationHFactor, options.dilationWFactor = dilation
        options.fusedActivationFunction = ACTIVATIONS.index(activation)

        unstrided_size = np.array(x.shape[1:3])
        if padding == "VALID":
            unstrided_size -= np.subtract(w.shape[1:3], 1) * dilation
        output_size = np.ceil(unstrided_size / stride).astype(int)
        bias_quant = None if x_quant is None else Quant(x_quant.scale * w_quant.scale)
        inputs = [
            self._output_index,
            self._add_tensor(w, w_quant, is_constant=True, axis=out_channel_axis),
            self._add_tensor(bias, bias_quant, is_constant=True),
        ]
        self._output = np.empty((len(x), *output_size, len(bias)), x.dtype)
        self._output_quant = y_quant
        self._output_index = self._add_tensor(self._output, y_quant)
        opcode_index = 1 if is_depthwise else 0
        self._operators.append(
            schema.OperatorT(opcode_index, inputs, [self._output_index], options_type, options)
        )

    def serialize(self) -> bytes:
        """Return the model in the ``.tflite`` format."""
        model = schema.ModelT(
            version=3,
            operatorCodes=[
                schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code)
                for code in _OPERATOR_CODES
            ],
            subgraphs=[schema.SubGraphT(self._tensors, [0], [self._output_index], self._operators)],
            buffers=self._buffers,
        )
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())


def build_layer_model(
    x: np.ndarray, w: np.ndarray, bias: np.ndarray, *, x_quant: Quant | None, **options: Any
) -> bytes:
    """Return a model of one layer, given the arguments of ``jconv.quantized_conv``."""
    builder = SequentialModelBuilder(x, x_quant)
    builder.add_conv(w, bias, **options)
    return builder.serialize()


def run_model(
    model: bytes, x: np.ndarray, kernel_set: str = "reference", thread_count: int = 1
) -> Interpreter:
    """Return an interpreter that has run ``model`` once on ``x``, with ``kernel_set``."""
    interpreter = Interpreter(
        model_content=model,
        num_threads=thread_count,
        experimental_op_resolver_type=KERNEL_SETS[kernel_set],
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    return interpreter


def get_output(interpreter: Interpreter) -> np.ndarray:
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
