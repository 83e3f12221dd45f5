"""Compare the answers for a T5 decoder whose two exports share one If with those for each export alone.

    python scripts/check_merged_decoder.py [--backend NAME]

One export is the first decoding step of google-t5/t5-small, and the other a later step with a key-value
cache. It needs the packages that models.py lists.
"""

import argparse
import io

import numpy as np
import onnx
import torch
import transformers
from model_recipes import TORCHSCRIPT_OPSET, TRANSLATION_PROMPT, as_arrays, load, name_cache, tokenize
from onnx import helper

import bisect_trt
from bisect_trt.tensors.spec import Tensors

REPOSITORY = "google-t5/t5-small"
SWITCH = "use_cache_branch"


class Step(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, encoded: torch.Tensor, *past: torch.Tensor) -> torch.Tensor:
        cache = transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())
        for layer in range(len(past) // 2):
            cache.self_attention_cache.update(*past[2 * layer : 2 * layer + 2], layer)
        return self.model(
            encoder_outputs=(encoded,), decoder_input_ids=ids, past_key_values=cache, use_cache=True
        ).logits


@torch.no_grad()
def exports() -> tuple[dict[bool, onnx.ModelProto], Tensors]:
    """By whether they take a cache, with the inputs of both."""
    model, prompt = (
        load(transformers.AutoModelForSeq2SeqLM, REPOSITORY),
        tokenize(REPOSITORY, TRANSLATION_PROMPT),
    )
    answer, encoded = model.generate(**prompt, max_new_tokens=6), model.encoder(**prompt).last_hidden_state
    earlier = model(encoder_outputs=(encoded,), decoder_input_ids=answer[:, :-1], use_cache=True)
    first = {"input_ids": answer[:, -1:], "encoder_hidden_states": encoded}
    later = first | name_cache(earlier.past_key_values.self_attention_cache, "past")
    found = {}
    for has_cache, inputs in (False, first), (True, later):
        torch.onnx.export(
            Step(model).eval(), tuple(inputs.values()), file := io.BytesIO(), input_names=list(inputs),
            output_names=["logits"], dynamo=False, opset_version=TORCHSCRIPT_OPSET,
        )  # fmt: skip
        found[has_cache] = onnx.load_from_string(file.getvalue())
    return found, as_arrays(later)


def merged(models: dict[bool, onnx.ModelProto]) -> onnx.ModelProto:
    """As Optimum merges them: the branches keep their names, which are the same in both."""

    def branch(model: onnx.ModelProto) -> onnx.GraphProto:
        return helper.make_graph(model.graph.node, "branch", [], model.graph.output, model.graph.initializer)

    node = helper.make_node(
        "If",
        [SWITCH],
        ["logits"],
        "merged",
        then_branch=branch(models[True]),
        else_branch=branch(models[False]),
    )
    inputs = [*models[True].graph.input, helper.make_tensor_value_info(SWITCH, onnx.TensorProto.BOOL, [1])]
    graph = helper.make_graph([node], "merged", inputs, models[True].graph.output)
    return helper.make_model(
        graph, opset_imports=models[True].opset_import, ir_version=models[True].ir_version
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", default="emulator")
    backend = parser.parse_args().backend
    models, feeds = exports()
    both = merged(models)
    for has_cache, alone in models.items():
        for label, model in ("alone", alone), ("merged", both):
            fed = {
                each.name: (feeds | {SWITCH: np.array([has_cache])})[each.name] for each in model.graph.input
            }
            result = bisect_trt.bisect(model, fed, "fp16", backend, progress=False)
            blamed = [
                f"{each.cause} at {each.node} and {len(each.repeats)} repeats" for each in result.findings
            ]
            print(
                f"{'with' if has_cache else 'without'} cache, {label}: {result.verdict}, {blamed}, "
                f"{len(result.keep_fp32)} nodes kept in fp32, {result.seconds['total']:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
