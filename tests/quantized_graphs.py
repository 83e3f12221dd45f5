"""Small quantized models with their float originals, in each form that the quantizers write."""

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper, numpy_helper

FP8, INT4, FP4 = ml_dtypes.float8_e4m3fn, ml_dtypes.int4, ml_dtypes.float4_e2m1fn
FORMS = ("int8", "int8 stored", "uint8", "fp8", "trt fp8", "int4", "nvfp4", "mxfp8")
WIDTH = 64


class Builder:
    def __init__(self, seed=0):
        self.random, self.nodes, self.constants = np.random.default_rng(seed), [], []

    def constant(self, value, dtype=np.float32):
        self.constants.append(
            numpy_helper.from_array(np.asarray(value).astype(dtype), f"c{len(self.constants)}")
        )
        return self.constants[-1].name

    def add(self, name, op, *operands, results=1, **attributes):
        outputs = [f"{name}:{number}" for number in range(results)]
        domain = "trt" if op.startswith("TRT_") else ""
        self.nodes.append(helper.make_node(op, operands, outputs, name, domain=domain, **attributes))
        return outputs[0] if results == 1 else outputs

    def pair(self, name, tensor, scale, dtype=np.int8, zero=0, **attributes):
        operands = self.constant(scale), self.constant(np.full(np.shape(scale), zero), dtype)
        codes = self.add(name, "QuantizeLinear", tensor, *operands, **attributes)
        return self.add(f"{name} back", "DequantizeLinear", codes, *operands, **attributes)

    def model(self, inputs, outputs, opset=23):
        """`outputs` gives the tensor for each name."""
        nodes = self.nodes + [helper.make_node("Identity", [t], [n], f"to {n}") for n, t in outputs.items()]
        graph = helper.make_graph(
            nodes,
            "quantized",
            [helper.make_tensor_value_info(n, TensorProto.FLOAT, a.shape) for n, a in inputs.items()],
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
            self.constants,
        )
        opsets = [helper.make_opsetid("", opset)]
        opsets += [helper.make_opsetid("trt", 1)] * any(node.domain for node in nodes)
        return helper.make_model(graph, opset_imports=opsets, ir_version=11)

    def activation(self, form, name, tensor, reach):
        if form in ("int8", "int8 stored", "fp8"):
            return self.pair(name, tensor, *((reach / 448, FP8) if form == "fp8" else (reach / 127,)))
        if form == "uint8":
            return self.pair(name, tensor, reach / 127, np.uint8, 128)
        if form == "trt fp8":
            codes = self.add(name, "TRT_FP8QuantizeLinear", tensor, scale := self.constant(reach / 448))
            return self.add(f"{name} back", "TRT_FP8DequantizeLinear", codes, scale)
        if form == "nvfp4":
            whole, blocks = self.constant(reach / 6 / 448), {"axis": -1, "block_size": 16}
            made = self.add(name, "TRT_FP4DynamicQuantize", tensor, whole, results=2, scale_type=17, **blocks)
            scales = self.add(f"{name} scales", "DequantizeLinear", made[1], whole)
            return self.add(f"{name} back", "DequantizeLinear", made[0], scales, **blocks)
        if form == "mxfp8":
            blocks = {"axis": -1, "block_size": 32}
            made = self.add(name, "TRT_MXFP8DynamicQuantize", tensor, results=2, output_dtype=17, **blocks)
            return self.add(f"{name} back", "TRT_MXFP8DequantizeLinear", *made, output_dtype=1, **blocks)
        return tensor

    def weight(self, form, name, floats, factor):
        def largest(block):
            return np.abs(floats).reshape(-1, block, floats.shape[1]).max(axis=1) * factor

        def stored(scales, high, dtype):
            steps = (floats / np.repeat(scales, len(floats) // len(scales), axis=0)).clip(-high, high)
            return self.constant(steps if dtype in (FP8, FP4) else np.rint(steps), dtype)

        if form == "int8":
            return self.pair(name, self.constant(floats), largest(len(floats))[0] / 127, axis=1)
        if form == "int8 stored":
            scales = largest(len(floats)) / 127
            return self.add(name, "DequantizeLinear", stored(scales, 127, np.int8), self.constant(scales[0]))
        if form == "int4":
            operands = stored(scales := largest(64) / 7, 7, INT4), self.constant(scales)
            return self.add(name, "DequantizeLinear", *operands, axis=0, block_size=64)
        if form == "nvfp4":
            whole = np.float32(largest(16).max() / 6 / 448)
            own = (largest(16) / 6 / whole).astype(FP8)
            scales = self.add(
                f"{name} scales", "DequantizeLinear", self.constant(own, FP8), self.constant(whole)
            )
            codes = stored(own.astype("f") * whole, 6, FP4)
            return self.add(name, "DequantizeLinear", codes, scales, axis=0, block_size=16)
        if form == "mxfp8":
            exponents = np.ceil(np.log2(largest(32) / 448))
            operands = stored(2**exponents, 448, FP8), self.constant(exponents + 127, np.uint8)
            return self.add(
                name, "TRT_MXFP8DequantizeLinear", *operands, axis=0, block_size=32, output_dtype=1
            )
        if form:
            return self.activation(form, name, self.constant(floats), np.abs(floats).max() * factor)
        return self.constant(floats)


def inputs(count=1, size=1.0):
    random = np.random.default_rng(1)
    return [{"x": size * random.standard_normal((16, WIDTH), np.float32)} for _ in range(count)]


def mlp(form, spoiled=None, layers=3, gain=0.5, output="y", before=None, after=None):
    """Residual layers, with the quantizers "a0", "w0" and so on. With no `form` it is the float model.

    `spoiled` gives factors for some of their scales. `before` and `after` add nodes at either end.
    """
    build, spoiled = Builder(), spoiled or {}
    tensor = before(build, "x") if before else "x"
    for layer in range(layers):
        floats = build.random.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5
        left = build.activation(form, f"a{layer}", tensor, 6 * spoiled.get(f"a{layer}", 1))
        right = build.weight(form, f"w{layer}", floats, spoiled.get(f"w{layer}", 1))
        bent = build.add(f"tanh{layer}", "Tanh", build.add(f"product{layer}", "MatMul", left, right))
        tensor = build.add(
            f"sum{layer}", "Add", tensor, build.add(f"gain{layer}", "Mul", bent, build.constant(gain))
        )
    return build.model(inputs()[0], {output: after(build, tensor) if after else tensor})


def random_quantized_graph(seed):
    """Products of small integers, with scales that are powers of two. Every type computes them exactly."""
    build = Builder(seed)
    random, form = build.random, ("int8", "int8 stored", "fp8")[seed % 3]
    dtype = FP8 if form == "fp8" else np.int8
    values = random.integers(-3, 4, (random.choice([8, 16, 48]), random.choice([32, 64]))).astype("f")
    feeds, tensor = {"x": values}, "x"
    for layer in range(random.integers(1, 5)):
        shape = values.shape[1], random.choice([32, 64, 96])
        floats = random.integers(-2, 3, shape) * (random.random(shape) < 0.2)
        left = build.pair(f"a{layer}", tensor, 2.0 ** -random.integers(0, 4), dtype)
        scales = 2.0 ** -random.integers(0, 4, shape[1] if random.random() < 0.5 else ())
        if form == "int8 stored":
            operands = build.constant(floats / scales, dtype), build.constant(scales)
            right = build.add(f"w{layer}", "DequantizeLinear", *operands, axis=1)
        else:
            right = build.pair(f"w{layer}", build.constant(floats), scales, dtype, axis=1)
        earlier, tensor = tensor, build.add(f"product{layer}", "MatMul", left, right)
        for step, op in enumerate(random.choice(["Add", "Relu", "Neg", "Sub"], random.integers(0, 4))):
            bias = build.constant(random.integers(-2, 3, shape[1]))
            other = earlier if op == "Sub" and shape[0] == shape[1] else bias
            tensor = build.add(f"n{layer}.{step}", op, tensor, *[other] * (op in ("Add", "Sub")))
        # FP8 holds every whole number up to 16, and INT8 in steps of an eighth up to 15.
        tensor = build.add(f"clip{layer}", "Clip", tensor, build.constant(-15), build.constant(15))
        values = np.zeros((len(values), shape[1]))
    return build.model(feeds, {"y": tensor}), feeds
