"""Builds and runs a model with Polygraphy's own code, and prints what the fake saw. Needs a fresh process."""

import json
import sys

import numpy as np
import tensorrt
from cuda.bindings import driver
from polygraphy import cuda
from polygraphy.backend import trt

from tests.backends.fake_tensorrt import DEVICE_BIT, STREAM
from tests.backends.running_fake import machine


class Cudart:
    """Polygraphy's wrapper of the CUDA runtime, over the fake driver."""

    def create_stream(self):
        return STREAM

    def stream_synchronize(self, stream):
        driver.cuCtxSynchronize()

    destroy_stream = stream_synchronize

    def malloc(self, nbytes):
        return driver.cuMemAlloc(nbytes)[1]

    def free(self, address):
        if address:
            driver.cuMemFree(address)

    def memcpy(self, dst, src, nbytes, kind, stream_ptr=None):
        driver.cuCtxSynchronize()
        (driver.cuMemcpyHtoD if dst & DEVICE_BIT else driver.cuMemcpyDtoH)(dst, src, nbytes)
        driver.cuCtxSynchronize()


driver.cuCtxSetCurrent("context")
cuda.cuda.G_CUDA = Cudart()
network = trt.SetLayerPrecisions(trt.NetworkFromOnnxPath(sys.argv[1]), {"layer 0": tensorrt.float32})
profile = trt.Profile().add("x", (1, 2), (2, 2), (4, 2))
config = trt.CreateConfig(fp16=True, precision_constraints="obey", profiles=[profile])
with trt.TrtRunner(trt.EngineFromNetwork(network, config)) as runner:
    outputs = [runner.infer({"x": np.ones((rows, 2), np.float32)})["y"].tolist() for rows in (3, 1)]
seen = {
    "strongly typed": machine.network._strong,
    "flags": sorted(machine.config._flags),
    "precisions": [node.precision and node.precision.name for node in machine.nodes],
    "outputs": outputs,
}
print(json.dumps(seen))
