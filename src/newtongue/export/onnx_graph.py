"""A model as one ONNX graph: the network is traced on one chunk, inside a loop that splits audio of any length."""

import hashlib
import json
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxscript  # noqa: F401  PyTorch's exporter requires onnxscript, and would report it missing only after tracing.
import torch
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor, nn

from newtongue.audio import SAMPLE_RATE
from newtongue.audio.vad import FRAME_SAMPLES, MIN_FRAMES, PAUSE_FRAMES
from newtongue.models.multilingual import MultilingualCtcModel
from newtongue.modules.packing import PackedBatch
from newtongue.text.vocabulary import DEFAULT_BLANK_ID

logger = logging.getLogger(__name__)

OPSET = 20
# A protobuf message is limited to 2 GB. Larger weights are saved as external data beside the graph.
MAX_INLINE_BYTES = 1.8e9
# The logit of an output index that the selected language does not use.
MASKED_LOGIT = -1e4

# Splits the audio as `audio.vad.split_at_pauses` does. A frame that decodes to a space precedes and follows each
# chunk. `export_graph` replaces the `Network` placeholder with the traced subgraphs.
CHUNK_LOOP_GRAPH = f"""
newtongue (float[samples] audio, int64 language) => (float[frames, labels] logits, float[frames] times)
<int64 vad_frame = {{{FRAME_SAMPLES}}}, int64 min_samples = {{{MIN_FRAMES * FRAME_SAMPLES}}},
 float sample_rate = {{{SAMPLE_RATE}}}, int64 zero = {{0}}, int64 one = {{1}}, int64 four = {{4}},
 int64 half_pause = {{{PAUSE_FRAMES // 2}}}, int64[1] axis0 = {{0}}, int64[1] axis1 = {{1}},
 int64[2] vad_shape = {{-1, {FRAME_SAMPLES}}}, int64[3] pool_shape = {{1, 1, -1}}, int64[1] flat_shape = {{-1}},
 float[1] zero_time = {{0}}>
{{
    max_samples = Gather(window_samples, language)
    space_frame = Gather(spaces, language)
    hop = Gather(hops, language)
    samples = Size(audio)
    has_audio = GreaterOrEqual(samples, min_samples)
    initial_logits = SequenceConstruct(space_frame)
    initial_times = SequenceConstruct(zero_time)
    final_end, all_logits, all_times = Loop("", has_audio, zero, initial_logits, initial_times) <body = chunk (
        int64 iteration, bool condition, int64 start, seq(float[?, ?]) logits_in, seq(float[?]) times_in
    ) => (bool has_more, int64 end, seq(float[?, ?]) logits_out, seq(float[?]) times_out) {{
        max_end = Add(start, max_samples)
        has_more = Greater(samples, max_end)
        start_1d = Unsqueeze(start, axis0)
        end = If(has_more) <
            then_branch = split_at_pause () => (int64 split_end) {{
                num_vad_frames = Div(max_samples, vad_frame)
                search_samples = Mul(num_vad_frames, vad_frame)
                search_end = Add(start_1d, search_samples)
                search_audio = Slice(audio, start_1d, search_end)
                vad_frames = Reshape(search_audio, vad_shape)
                means = ReduceMean(vad_frames, axis1)
                centered = Sub(vad_frames, means)
                power = ReduceSumSquare(centered, axis1)
                power_3d = Reshape(power, pool_shape)
                pooled = AveragePool <kernel_shape = [{PAUSE_FRAMES}]> (power_3d)
                pause_power = Reshape(pooled, flat_shape)
                num_pauses = Shape(pause_power)
                first_candidate = Div(num_pauses, four)
                candidates = Slice(pause_power, first_candidate, num_pauses)
                best_candidate = ArgMin(candidates)
                pause_start = Add(best_candidate, first_candidate)
                pause_center = Add(pause_start, half_pause)
                chunk_samples = Mul(pause_center, vad_frame)
                split_end_1d = Add(start_1d, chunk_samples)
                split_end = Squeeze(split_end_1d)
            }},
            else_branch = last_chunk () => (int64 audio_end) {{ audio_end = Identity(samples) }}
        >
        end_1d = Unsqueeze(end, axis0)
        waveform = Slice(audio, start_1d, end_1d)
        chunk_logits = Network(waveform)
        padded_logits = Concat <axis = 0> (chunk_logits, space_frame)
        num_frames_1d = Shape <end = 1> (padded_logits)
        num_frames = Squeeze(num_frames_1d)
        frame_indices = Range(zero, num_frames, one)
        offsets = Mul(frame_indices, hop)
        positions = Add(offsets, start)
        float_positions = Cast <to = 1> (positions)
        chunk_times = Div(float_positions, sample_rate)
        logits_out = SequenceInsert(logits_in, padded_logits)
        times_out = SequenceInsert(times_in, chunk_times)
    }}>
    logits = ConcatFromSequence <axis = 0> (all_logits)
    times = ConcatFromSequence <axis = 0> (all_times)
}}
"""

TensorFunction = Callable[[Tensor], Tensor]


def export_graph(models: Mapping[str, MultilingualCtcModel], path: Path) -> None:
    """Write one graph of all languages to `path`. `models` has each label's model, which uses `PORTABLE_BACKEND`."""
    labels, configs = list(models), [model.languages[label] for label, model in models.items()]
    for model, config in zip(models.values(), configs, strict=True):
        model.backbone.load_layers(config.layer)
    num_outputs = max(len(config.letters) for config in configs)
    graph, builder = onnx.parser.parse_graph(CHUNK_LOOP_GRAPH), _GraphBuilder()

    def encode_waveform(label: str, waveform: Tensor) -> Tensor:
        model = models[label]
        return model.encode(model.backbone.apply_front_end([waveform]).with_languages([label]))[0]

    def apply_head(label: str, features: Tensor) -> Tensor:
        (logits,) = models[label].apply_heads(PackedBatch.from_sequences([features], [label]))
        return nn.functional.pad(logits, (0, num_outputs - logits.shape[1]), value=MASKED_LOGIT)

    # Languages with the same backbone and feature key share one encoder subgraph.
    keys = [(model.backbone, model.get_feature_key(label)) for label, model in models.items()]
    distinct_keys = list(dict.fromkeys(keys))
    encoders = [
        builder.trace_subgraph(
            partial(encode_waveform, labels[keys.index(key)]), torch.randn(2 * SAMPLE_RATE), "waveform"
        )
        for key in distinct_keys
    ]
    heads = [
        builder.trace_subgraph(partial(apply_head, label), torch.randn(99, model.backbone.hidden_size), "features")
        for label, model in models.items()
    ]
    network_nodes = [
        helper.make_node("Gather", ["routes", "language"], ["encoder_index"]),
        *builder.create_switch("encoder_index", encoders, "features"),
        # The lookup makes a negative `language` count from the end, as it does in the other tables.
        helper.make_node("Gather", ["heads", "language"], ["head_index"]),
        *builder.create_switch("head_index", heads, "chunk_logits"),
    ]
    body = next(node for node in graph.node if node.op_type == "Loop").attribute[0].g
    placeholder_index = [node.op_type for node in body.node].index("Network")
    nodes = [*body.node[:placeholder_index], *network_nodes, *body.node[placeholder_index + 1 :]]
    del body.node[:]
    body.node.extend(nodes)

    space_ids = [config.letters.index(" ") if " " in config.letters else DEFAULT_BLANK_ID for config in configs]
    tables: dict[str, NDArray[Any]] = {
        "routes": np.array([distinct_keys.index(key) for key in keys], np.int64),
        "heads": np.arange(len(labels), dtype=np.int64),
        "window_samples": np.array([int(config.window_seconds * SAMPLE_RATE) for config in configs], np.int64),
        "spaces": np.where(np.eye(num_outputs)[space_ids, None], 0, MASKED_LOGIT).astype(np.float32),
        "hops": np.array([model.backbone.hop_length for model in models.values()], np.int64),
    }
    proto = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)])
    proto.graph.initializer.extend(numpy_helper.from_array(table, name) for name, table in tables.items())
    use_external_data = sum(len(tensor.raw_data) for tensor in builder.initializers.values()) > MAX_INLINE_BYTES
    # `append` copies, so each tensor is released from the builder at once to bound peak memory.
    while builder.initializers:
        proto.graph.initializer.append(builder.initializers.popitem()[1])
    vocabularies = {label: config.letters for label, config in zip(labels, configs, strict=True)}
    helper.set_model_props(proto, {"letters": json.dumps(vocabularies)})
    onnx.save(proto, path, save_as_external_data=use_external_data, location=f"{path.name}.data")


class _GraphBuilder:
    """Builds subgraphs that read their input from the enclosing graph, and deduplicates their initializers."""

    def __init__(self) -> None:
        self.initializers: dict[str, TensorProto] = {}
        self._num_subgraphs = 0

    def trace_subgraph(self, function: TensorFunction, example_input: Tensor, input_name: str) -> GraphProto:
        self._num_subgraphs += 1
        logger.info("tracing part %d of the graph", self._num_subgraphs)
        traced = _trace_function(function, example_input)
        new_names = {traced.input[0].name: input_name, "": ""}
        new_names |= {tensor.name: self._add_initializer(tensor) for tensor in traced.initializer}

        def rename_values(names: Sequence[str]) -> list[str]:
            return [new_names.get(name, f"{self._num_subgraphs}.{name}") for name in names]

        # The nodes are rebuilt, because the metadata of traced nodes contains local file paths.
        nodes = [
            NodeProto(
                op_type=node.op_type,
                input=rename_values(node.input),
                output=rename_values(node.output),
                attribute=node.attribute,
            )
            for node in traced.node
        ]
        return _create_subgraph(nodes, *rename_values([traced.output[0].name]))

    def create_switch(
        self, index_name: str, cases: Sequence[GraphProto], output_name: str, offset: int = 0
    ) -> list[NodeProto]:
        """Return nodes that run only `cases[index - offset]`: a binary tree of `If`, as nesting depth is limited."""
        if len(cases) == 1:
            return [*cases[0].node, helper.make_node("Identity", [cases[0].output[0].name], [output_name])]

        def create_branch(name: str, start: int, end: int) -> onnx.AttributeProto:
            branch_output = f"{output_name}.{name[0]}"
            nodes = self.create_switch(index_name, cases[start:end], branch_output, offset + start)
            return helper.make_attribute(name, _create_subgraph(nodes, branch_output))

        middle = len(cases) // 2
        branches = [create_branch("then_branch", 0, middle), create_branch("else_branch", middle, len(cases))]
        threshold = self._add_initializer(numpy_helper.from_array(np.array(offset + middle, np.int64)))
        condition = f"{output_name}.condition"
        return [
            helper.make_node("Less", [index_name, threshold], [condition]),
            NodeProto(op_type="If", input=[condition], output=[output_name], attribute=branches),
        ]

    def _add_initializer(self, tensor: TensorProto) -> str:
        """Store `tensor` under a content hash, and return that name."""
        array = numpy_helper.to_array(tensor)
        name = "w" + hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()[:16]
        if name not in self.initializers:
            self.initializers[name] = numpy_helper.from_array(array, name)
        return name


def _create_subgraph(nodes: Sequence[NodeProto], output_name: str) -> GraphProto:
    output = helper.make_tensor_value_info(output_name, TensorProto.FLOAT, [None, None])
    return helper.make_graph(nodes, output_name, [], [output])


def _trace_function(function: TensorFunction, example_input: Tensor) -> GraphProto:
    """Export `function` with a dynamic first input dimension."""

    class Wrapper(nn.Module):
        def forward(self, inputs: Tensor) -> Tensor:
            return function(inputs)

    # The exporter warns about missing optional packages and about deprecations in PyTorch itself.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        dynamic_shapes = [{0: torch.export.Dim.DYNAMIC}]
        program = torch.onnx.export(
            Wrapper().eval(), (example_input,), dynamic_shapes=dynamic_shapes, opset_version=OPSET, verbose=False
        )
    assert program
    return program.model_proto.graph
