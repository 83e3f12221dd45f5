"""Valid models that meet a limit of TensorRT. The node named `bad` meets it."""

import onnx.parser

# By words that the advice must hold: the inputs and outputs, the constants, and the nodes.
_GRAPHS = {
    "zero point of 0": (
        "(int8[4] x) => (float[4] y) <float s = {0.5}, int8 z = {3}>",
        "[bad] y = DequantizeLinear(x, s, z)",
    ),
    "positive scales": (
        "(int8[4] x) => (float[4] y) <float s = {-0.5}, int8 z = {0}>",
        "[bad] y = DequantizeLinear(x, s, z)",
    ),
    "before the Gather": (
        "(int64[2] x) => (float[2] y) <int8[3] w = {1, 2, 3}, float s = {0.5}, int8 z = {0}>",
        "[bad] q = Gather(w, x)  y = DequantizeLinear(q, s, z)",
    ),
    "training mode": (
        "(float[4,2] x) => (float[4,2] y) <float[2] a = {1, 2}>",
        "[bad] y, m, v = BatchNormalization<training_mode = 1>(x, a, a, a, a)",
    ),
    "no QLinearConv": (
        "(uint8[1,1,2,2] x) => (uint8[1,1,2,2] y) <float s = {0.5}, uint8 z = {0}, uint8[1,1,1,1] w = {3}>",
        "[bad] y = QLinearConv(x, s, z, w, s, z, s, z)",
    ),
    "no MatMulInteger": ("(int8[2,2] x) => (int32[2,2] y)", "[bad] y = MatMulInteger(x, x)"),
    "no Det": ("(float[2,2] x) => (float y)", "r = Relu(x)  [bad] y = Det(r)"),
    "no NonZero": ("(float[4] x) => (int64[1,n] y)", "[bad] y = NonZero(x)"),
    "no DFT": ("(float[1,4,1] x) => (float[1,4,2] y)", "[bad] y = DFT(x)"),
    "no BiasGelu": ("(float[2,2] x, float[2] b) => (float[2,2] y)", "[bad] y = com.microsoft.BiasGelu(x, b)"),
    "type that this Cast": ("(float[4] x) => (float[4] y)", "[bad] n = Cast<to = 5>(x)  y = Cast<to = 1>(n)"),
    "type that this Add": ("(uint8[4] x) => (uint8[4] y)", "[bad] y = Add(x, x)"),
    "type that this Abs": ("(int16[4] x) => (int16[4] y)", "[bad] y = Abs(x)"),
    "type that this MatMul": ("(int32[2,2] x) => (int32[2,2] y)", "[bad] y = MatMul(x, x)"),
    "8 axes": ("(float[1,1,1,1,1,1,1,1,2] x) => (float[1,1,1,1,1,1,1,1,2] y)", "[bad] y = Relu(x)"),
    "Merge some axes": (
        "(float[2] x) => (float[2] y) <int64[8] a = {0,1,2,3,4,5,6,7}>",
        "[bad] u = Unsqueeze(x, a)  y = Squeeze(u, a)",
    ),
    "3840": (
        "(float[5000] x) => (float[4000] y) <int64[1] k = {4000}>",
        "[bad] y, i = TopK(x, k)",
    ),
    "operand of this ReduceSum": (
        "(float[2,2] x, int64[1] a) => (float[a,b] y)",
        "[bad] y = ReduceSum(x, a)",
    ),
    "refuses this Resize": (
        "(float[1,1,4,4] x) => (float[1,1,2,2] y) <float[4] s = {1, 1, 0.5, 0.5}>",
        '[bad] y = Resize<antialias = 1, mode = "linear">(x, , s)',
    ),
    "refuses this MaxPool": (
        "(float[1,1,4,4] x) => (float[1,1,3,3] y, int64[1,1,3,3] i)",
        "[bad] y, i = MaxPool<kernel_shape = [2, 2]>(x)",
    ),
    "ScatterND with reduction": (
        "(float[4] x) => (float[4] y) <int64[1,1] i = {1}, float[1] u = {2}>",
        '[bad] y = ScatterND<reduction = "add">(x, i, u)',
    ),
    "no NonMaxSuppression": (
        "(float[1,2,4] x, float[1,1,2] s) => (int64[n,3] y) <int64[1] k = {2}>",
        "[bad] y = NonMaxSuppression(x, s, k)",
    ),
    "Dropout in training mode": (
        "(float[4] x) => (float[4] y) <float r = {0}, bool t = {1}>",
        "[bad] y = Dropout(x, r, t)",
    ),
    "both branches": (
        "(float[4] x, bool c) => (float[n] y)",
        """[bad] y = If<then_branch = a () => (float[4] p) { p = Relu(x) },
                        else_branch = b () => (float q) { q = ReduceSum<keepdims = 0>(x) }>(c)""",
    ),
    "keep its shape": (
        "(float[1] x) => (float[n] y) <int64 n = {2}, bool go = {1}>",
        """[bad] y = Loop<body = b (int64 i, bool c, float[k] v) => (bool d, float[m] w) {
               d = Identity(c)  w = Concat<axis = 0>(v, v) }>(n, go, x)""",
    ),
}


def _model(head, nodes):
    imports = '<ir_version: 10, opset_import: ["": 20, "com.microsoft": 1]>'
    return onnx.parser.parse_model(f"{imports} g {head} {{ {nodes} }}")


REFUSED = {advice: _model(*parts) for advice, parts in _GRAPHS.items()}
