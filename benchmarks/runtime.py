"""One inference runtime at one setting, in a separate process. Prints the seconds and the transcripts as JSON.

python benchmarks/runtime.py NAME SETTING INPUT DIRECTORY
python benchmarks/runtime.py convert DIRECTORY

INPUT is an .npz of recordings. SETTING is a batch size, or "side" for one clip per core in parallel. DIRECTORY holds
the converted models. Timing starts after loading, warmup and audio decoding.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched, chain
from pathlib import Path

import numpy as np

CHECKPOINT, WHISPER_CHECKPOINT = "facebook/wav2vec2-base-960h", "openai/whisper-small"
CORE_COUNT = len(os.sched_getaffinity(0))
PARALLEL_SETTING = "side"
# If this import fails, OpenVINO uses a stub that sends no telemetry.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]


def convert_models(directory):
    import torch
    from ctranslate2.converters import TransformersConverter
    from onnxruntime.quantization import quantize_dynamic
    from transformers import Wav2Vec2ForCTC

    if (directory / "whisper").exists():
        return
    model, axes = Wav2Vec2ForCTC.from_pretrained(CHECKPOINT).eval(), {"wave": {0: "clips", 1: "samples"}}
    graph_path = directory / "float32.onnx"
    torch.onnx.export(
        model, (torch.randn(1, 16000),), graph_path, input_names=["wave"], dynamic_axes=axes, dynamo=False
    )
    # ONNX Runtime's int8 convolutions are slower than its float32 ones.
    quantize_dynamic(graph_path, directory / "int8.onnx", op_types_to_quantize=["MatMul"], per_channel=True)
    converter = TransformersConverter(WHISPER_CHECKPOINT, copy_files=["tokenizer.json"])
    converter.convert(directory / "whisper", quantization="int8")


def load_transformers(precision, directory, is_parallel):
    import torch
    from transformers import Wav2Vec2ForCTC

    dtype, device = getattr(torch, precision), "cuda" if torch.cuda.is_available() else "cpu"
    model = Wav2Vec2ForCTC.from_pretrained(CHECKPOINT, dtype=dtype).to(device).eval()
    torch.set_num_threads(1 if is_parallel else CORE_COUNT)

    @torch.inference_mode()
    def compute_logits(batch):
        return model(torch.from_numpy(batch).to(device, dtype)).logits.float().cpu().numpy()

    return compute_logits


def load_onnxruntime(precision, directory, is_parallel):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1 if is_parallel else CORE_COUNT
    session = onnxruntime.InferenceSession(directory / f"{precision}.onnx", options)
    return lambda batch: session.run(None, {"wave": batch})[0]


def load_openvino(directory, is_parallel):
    import openvino

    stream_count = CORE_COUNT if is_parallel else 1
    config = {"INFERENCE_PRECISION_HINT": "bf16", "NUM_STREAMS": stream_count, "INFERENCE_NUM_THREADS": CORE_COUNT}
    model, thread_state = openvino.Core().compile_model(directory / "float32.onnx", "CPU", config), threading.local()

    def compute_logits(batch):
        if not hasattr(thread_state, "request"):
            thread_state.request = model.create_infer_request()
        return thread_state.request.infer([batch])[0]

    return compute_logits


def create_ctc_transcriber(load_runtime, setting, directory):
    """Chunks are sorted by length before batching. A long recording is split where newtongue splits it."""
    from newtongue.audio.vad import split_at_pauses
    from newtongue.backbones.hub import Repository

    is_parallel = setting == PARALLEL_SETTING
    compute_logits, batch_size = load_runtime(directory, is_parallel), 1 if is_parallel else int(setting)
    vocabulary = json.loads(Repository(CHECKPOINT).get_file("vocab.json").read_bytes())
    tokens = {index: token.replace("|", " ") if len(token) == 1 else "" for token, index in vocabulary.items()}

    def transcribe_batch(waveforms):
        max_length = max(map(len, waveforms))
        normalized = ((waveform - waveform.mean()) / np.sqrt(waveform.var() + 1e-7) for waveform in waveforms)
        batch = np.stack([np.pad(waveform, (0, max_length - len(waveform))) for waveform in normalized])
        padded_paths = compute_logits(batch).argmax(2)
        paths = (path[: len(waveform) // 320] for path, waveform in zip(padded_paths, waveforms, strict=True))
        return ["".join(tokens[index] for index in path[np.diff(path, prepend=-1) != 0]) for path in paths]

    def transcribe_recordings(waveforms):
        recordings = [[chunk for _, chunk in split_at_pauses([waveform], 30)] for waveform in waveforms]
        chunks = list(chain.from_iterable(recordings))
        order = sorted(range(len(chunks)), key=lambda index: len(chunks[index]))
        batches = [[chunks[index] for index in indices] for indices in batched(order, batch_size, strict=False)]
        with ThreadPoolExecutor(CORE_COUNT if is_parallel else 1) as executor:
            indexed_texts = zip(order, chain.from_iterable(executor.map(transcribe_batch, batches)), strict=True)
            texts = (text for _, text in sorted(indexed_texts))
        return [" ".join(next(texts) for _ in recording) for recording in recordings]

    return transcribe_recordings


def create_faster_whisper_transcriber(setting, directory):
    """Decoding is greedy, with no timestamps and no temperature fallback."""
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    is_parallel = setting == PARALLEL_SETTING
    thread_options = {"cpu_threads": 1, "num_workers": CORE_COUNT} if is_parallel else {"cpu_threads": CORE_COUNT}
    model = WhisperModel(str(directory / "whisper"), "cpu", compute_type="int8", **thread_options)
    run_model = model.transcribe
    if setting not in ("1", PARALLEL_SETTING):
        run_model = partial(BatchedInferencePipeline(model).transcribe, batch_size=int(setting))

    def transcribe_recording(waveform):
        segments, _ = run_model(waveform, language="en", beam_size=1, temperature=0, without_timestamps=True)
        return " ".join(segment.text for segment in segments)

    def transcribe_recordings(waveforms):
        with ThreadPoolExecutor(CORE_COUNT if is_parallel else 1) as executor:
            return list(executor.map(transcribe_recording, waveforms))

    return transcribe_recordings


def create_newtongue_transcriber(name, precision, directory):
    from newtongue import Model

    model = Model.open(name, precision=precision)
    return lambda waveforms: [transcript.text for transcript in model.transcribe_all(waveforms)]


# Each takes `(setting, directory)`, and returns a function from waveforms to texts.
RUNTIMES: dict[str, Callable] = {
    "transformers, float32": partial(create_ctc_transcriber, partial(load_transformers, "float32")),
    "transformers, bf16": partial(create_ctc_transcriber, partial(load_transformers, "bfloat16")),
    "ONNX Runtime, float32": partial(create_ctc_transcriber, partial(load_onnxruntime, "float32")),
    "ONNX Runtime, int8": partial(create_ctc_transcriber, partial(load_onnxruntime, "int8")),
    "OpenVINO, bf16": partial(create_ctc_transcriber, load_openvino),
    "faster-whisper, int8": create_faster_whisper_transcriber,
}


def measure_runtime(name, setting, input_path, directory):
    """A `name` that is not in `RUNTIMES` is a newtongue model, and `setting` is then its precision."""
    transcribe_recordings = RUNTIMES.get(name, partial(create_newtongue_transcriber, name))(setting, Path(directory))
    waveforms = list(np.load(input_path).values())
    transcribe_recordings([waveforms[0][:48000]])
    start_time = time.monotonic()
    texts = transcribe_recordings(waveforms)
    print(json.dumps({"seconds": time.monotonic() - start_time, "texts": texts}))


def main():
    match sys.argv[1:]:
        case ["convert", directory]:
            convert_models(Path(directory))
        case [name, setting, input_path, directory]:
            measure_runtime(name, setting, input_path, directory)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
