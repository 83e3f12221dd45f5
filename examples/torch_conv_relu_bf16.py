"""Conv2d with ReLU in bf16, which has been reported to give inf in Torch-TensorRT.

Needs bisect-trt's torch extra. With no GPU the first verdict comes from the emulator.
"""

import torch

import bisect_trt


class ConvRelu(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 16, kernel_size=3)
        self.relu = torch.nn.ReLU()

    def forward(self, image):
        return self.relu(self.conv(image))


torch.manual_seed(0)
module = ConvRelu().eval().to(torch.bfloat16)
image = torch.randn(1, 3, 224, 224).to(torch.bfloat16)

# This goes through ONNX. With backend="torch-tensorrt", Torch-TensorRT itself is tested.
print(bisect_trt.bisect(module, (image,)), end="\n\n")

# To judge it with no GPU, pass what the compiled module returned. Here torch's own result stands in for
#     torch_tensorrt.compile(module, inputs=[image])(image)
with torch.no_grad():
    output = module(image)
print(bisect_trt.bisect(module, (image,), observed=output), end="\n\n")

# The reported symptom, planted. No rounding gives it, so it is the engine's fault.
output[0, 0, 0, :8] = torch.inf
result = bisect_trt.bisect(module, (image,), observed=output)
print(result)
for finding in result.findings:
    print(f"{finding.verdict} ({finding.cause}) in module {finding.module}")
