"""facebook/bart-base in fp16, which has been reported to be off by 6.18 in Torch-TensorRT.

Needs bisect-trt's torch extra and transformers, and downloads the model (560 MB).
With no GPU the first verdict comes from the emulator.
"""

import torch
import transformers

import bisect_trt

NAME = "facebook/bart-base"
REPORTED_ERROR = 6.18

module = transformers.AutoModel.from_pretrained(NAME, use_cache=False).eval().half()
tokens = dict(transformers.AutoTokenizer.from_pretrained(NAME)("Hello, my dog is cute", return_tensors="pt"))

# This goes through ONNX. With backend="torch-tensorrt", Torch-TensorRT itself is tested.
result = bisect_trt.bisect(module, tokens)
print(result)
for row in result.outputs:
    print(f"{row.name}: no element is off by more than {row.max_abs_error:.2g}")

# To judge it with no GPU, pass what the compiled module returned. Here torch's own result stands in for
#     torch_tensorrt.compile(module, kwarg_inputs=tokens)(**tokens)
with torch.no_grad():
    outputs = dict(module(**tokens))
print("", bisect_trt.bisect(module, tokens, observed=outputs), sep="\n")

# An error of the reported size, planted. Can rounding explain it?
outputs["last_hidden_state"][0, 0, 0] += REPORTED_ERROR
result = bisect_trt.bisect(module, tokens, observed=outputs)
print("", result, sep="\n")
for finding in result.findings:
    print(f"{finding.verdict} ({finding.cause}) in module {finding.module}")
