"""The child process of a training job.

It reads a pickled `JobRequest` from stdin, and writes a stream of pickles to stdout: any number of `ProgressEvent`s,
then an `Addition` or a `NewtongueError`. The end of stdin cancels the job, so it does not outlive a killed server.
"""

import _thread
import gc
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from newtongue.config import Hyperparameters
from newtongue.errors import NewtongueError, TrainingError
from newtongue.progress import ProgressEvent
from newtongue.results import Addition

# After this long, a canceled job exits without deleting its workspace.
CANCEL_TIMEOUT_SECONDS = 10

type WorkerMessage = ProgressEvent | Addition | NewtongueError


@dataclass(frozen=True)
class JobRequest:
    """`options` are keyword arguments of `Model.add`."""

    model_directory: str
    device: str
    precision: str
    hyperparameters: Hyperparameters
    language: str
    table_path: str
    options: dict[str, Any]


def run_job(send_message: Callable[[WorkerMessage], None], request: JobRequest) -> None:
    # The time limit includes the import of PyTorch.
    start_time = time.monotonic()
    import torch

    from newtongue.api import Model

    try:
        # A run that ends in a `TrainingError` deletes its workspace, so the next one does not try to resume it.
        signal.signal(signal.SIGTERM, _raise_cancellation)
        model = Model.open(request.model_directory, device=request.device, precision=request.precision)
        model.hyperparameters = request.hyperparameters
        data = {request.language: request.table_path}
        result = model.add(data, started=start_time, progress=send_message, **request.options)
    except NewtongueError as error:
        send_message(error)
    except (OSError, torch.OutOfMemoryError) as error:
        send_message(TrainingError(str(error)))
    else:
        send_message(result)


def _raise_cancellation(*_: object) -> NoReturn:
    raise TrainingError("training was canceled")


def _cancel_at_end_of_input() -> None:
    os.read(sys.stdin.fileno(), 1)
    if callable(signal.getsignal(signal.SIGTERM)):
        _thread.interrupt_main(signal.SIGTERM)
        time.sleep(CANCEL_TIMEOUT_SECONDS)
    os._exit(1)


def main() -> None:
    # Ctrl-C reaches the server's whole process group, and the server then cancels the job.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Traversing PyTorch's objects during its import takes most of a second.
    gc.set_threshold(100_000)
    request = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_cancel_at_end_of_input, daemon=True).start()
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0) as pipe:
        # Anything that a library prints would corrupt the stream.
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

        def send_message(message: WorkerMessage) -> None:
            try:
                pipe.write(pickle.dumps(message))
            except OSError:
                # The server has exited.
                if isinstance(message, ProgressEvent):
                    _raise_cancellation()

        run_job(send_message, request)


if __name__ == "__main__":
    main()
