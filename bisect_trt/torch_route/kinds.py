"""For each of torch's operators, the ONNX operator that moves, rounds or chooses as it does.

One that is not listed is taken to be smooth and to round once, as Exp does.
"""

from collections.abc import Mapping
from typing import Any

_LIKE = {
    # These copy or pick elements.
    "Identity": "alias clone contiguous detach dropout lift_fresh_copy",
    "Reshape": "_reshape_copy _unsafe_view flatten reshape squeeze unflatten unsqueeze view view_copy",
    "Transpose": "flip mT movedim numpy_T permute pixel_shuffle pixel_unshuffle roll t transpose",
    "Slice": "as_strided diagonal narrow select slice unfold",
    "Split": "chunk split split_with_sizes tensor_split unbind",
    "Concat": "cat concat stack",
    "Expand": "expand",
    "Tile": "repeat tile",
    "Gather": "embedding index_select",
    "GatherElements": "gather",
    "Pad": "constant_pad_nd pad",
    "Where": "copy fill index masked_fill select_scatter slice_scatter tril triu where",
    "Abs": "abs neg",
    "Relu": "relu",
    "Clip": "clamp clamp_max clamp_min clip hardtanh relu6",
    "Max": "amax amin max maximum min minimum",
    "MaxPool": "adaptive_max_pool2d max_pool1d max_pool2d max_pool2d_with_indices max_pool3d",
    # These are exact where their operands and results fit the type.
    "Add": "add",
    "Sub": "rsub sub",
    "Mul": "mul square",
    # These add up many terms.
    "Gemm": "addmm linear",
    "MatMul": "bmm dot matmul mm mv tensordot",
    "Einsum": "addbmm baddbmm einsum",
    "Conv": "conv1d conv2d conv3d convolution deform_conv2d",
    "ConvTranspose": "conv_transpose1d conv_transpose2d conv_transpose3d",
    "Attention": """scaled_dot_product_attention _scaled_dot_product_cudnn_attention
        _scaled_dot_product_efficient_attention _scaled_dot_product_flash_attention
        _scaled_dot_product_flash_attention_for_cpu""",
    "LSTM": "bilinear gru lstm rnn_relu rnn_tanh",
    "ReduceSum": "sum",
    "ReduceMean": "mean std std_mean var var_mean",
    "ReduceL2": "linalg_norm linalg_vector_norm norm",
    "ReduceProd": "cumprod prod",
    "CumSum": "cumsum",
    "AveragePool": """_adaptive_avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
        avg_pool1d avg_pool2d avg_pool3d cdist cosine_similarity index_add scatter_add upsample_bicubic2d
        upsample_bilinear2d upsample_linear1d upsample_trilinear3d""",
    "LayerNormalization": "_fused_rms_norm layer_norm native_layer_norm rms_norm",
    "InstanceNormalization": """_native_batch_norm_legit _native_batch_norm_legit_functional
        _native_batch_norm_legit_no_training batch_norm group_norm instance_norm native_group_norm""",
    # These round a value near 1 on the way.
    "Elu": "celu elu expm1 log1p log_sigmoid logsumexp selu",
    "Sigmoid": "hardsigmoid sigmoid",
    "Softplus": "softplus",
    "LogSoftmax": "_log_softmax log_softmax",
    "Gelu": "gelu hardswish mish silu",
    "Softmax": "_safe_softmax _softmax softmax",
    "Exp": "exp",
    "Pow": "pow",
    # These jump.
    "Floor": "ceil floor floor_divide fmod frac remainder round trunc",
    "Sign": "heaviside sgn sign",
    "Shrink": "hardshrink threshold",
    "ArgMax": "argmax argmin",
    "TopK": "argsort sort topk",
    "RandomUniformLike": """bernoulli cauchy exponential geometric log_normal multinomial normal
        normal_functional poisson rand rand_like randint randint_like randn randn_like randperm uniform""",
}
_KINDS = {name: kind for kind, names in _LIKE.items() for name in names.split()}


def kind_of(name: str, arguments: Mapping[str, Any], gives_indices: bool) -> tuple[str, dict[str, Any]]:
    """The ONNX operator, and those of its attributes that the judge reads. `arguments` go by their names."""
    kind, axis = _KINDS.get(name, name), arguments.get("dim")
    if name == "native_dropout" and arguments["train"] is not False and arguments["p"]:
        return "RandomUniformLike", {}
    if name == "div" and arguments.get("rounding_mode"):
        return "Floor", {}
    if name == "view" and "dtype" in arguments:
        return "BitCast", {}
    if name == "convolution" and arguments["transposed"]:
        return "ConvTranspose", {}
    if kind == "ArgMax" or (kind == "Max" and gives_indices):
        return (name, {}) if axis is None else ("ArgMax", {"axis": axis})
    if kind == "TopK":
        largest = arguments.get("largest", arguments.get("descending"))
        return kind, {"axis": axis, "largest": int(largest), "sorted": int(arguments.get("sorted", True))}
    if name == "scatter" and "src" in arguments and "reduce" not in arguments:
        return "ScatterElements", {"axis": axis}
    if name == "permute":
        return kind, {"perm": [each % len(arguments["dims"]) for each in arguments["dims"]] or [0]}
    if kind in ("Conv", "ConvTranspose"):
        return kind, {"group": arguments.get("groups", 1)}
    if kind in ("Gather", "GatherElements"):
        return kind, {"axis": axis or 0}
    if name == "einsum":
        return kind, {"equation": arguments["equation"]}
    return kind, {"transB": 1} if name == "linear" else {}
