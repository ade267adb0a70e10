"""Training under `torchrun`. Rank 0 leads, and the other ranks run the functions that it broadcasts.

Only the leader reads the clock, validates, and writes checkpoints and the model. So the ranks cannot disagree, and a
run can resume with any world size.
"""

import io
import pickle
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch import Tensor, distributed

from newtongue.audio import EmbeddedAudio
from newtongue.backbones import Backbone, Checkpoint, load_backbone
from newtongue.backends import Backend
from newtongue.distributed import get_rank, get_world_size, init_distributed
from newtongue.errors import NewtongueError


def run_on_leader[Result](function: Callable[[], Result], backend: Backend) -> Result:
    """Call `function` on rank 0. Every rank returns its result or raises its error."""
    init_distributed(backend.device.type == "cuda")
    if get_rank():
        return _serve_leader(backend)
    try:
        result = function()
    except (NewtongueError, OSError) as error:
        _send_message("error", error)
        raise
    _send_message("result", result)
    return result


class ReplicatedFunction[**Arguments, Result]:
    """A function that is copied to every rank, where it replaces the previous one. A call runs all the copies."""

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        self._function = function
        _send_message("function", function)

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        _send_message("call", (args, kwargs))
        try:
            return self._function(*args, **kwargs)
        except (NewtongueError, OSError) as error:
            if get_world_size() == 1:
                raise
            # The other ranks are inside the call and cannot receive the error. `torchrun` terminates them.
            raise SystemExit(f"newtongue: {error}") from error


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Sum `tensor` over the ranks, in place."""
    if get_world_size() > 1:
        distributed.all_reduce(tensor)
    return tensor


def _serve_leader(backend: Backend) -> Any:
    @cache
    def get_backbone(name: str, revision: str) -> Backbone:
        return load_backbone(Checkpoint(name, revision), backend)

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            is_backbone = (module, name) == (Backbone.__module__, Backbone.__name__)
            return get_backbone if is_backbone else super().find_class(module, name)

    function: Any = None
    while True:
        data = io.BytesIO(_broadcast_bytes(b""))
        match torch.load(data, backend.device, _override_pickle(Unpickler=Unpickler), weights_only=False):
            case "result", result:
                return result
            case "error", error:
                raise error
            case "function", function:
                pass
            case "call", (args, kwargs):
                function(*args, **kwargs)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """Send a backbone by name, and embedded audio with its bytes."""
        if isinstance(value, Backbone):
            return Backbone, (value.checkpoint.name, value.checkpoint.revision)
        if isinstance(value, EmbeddedAudio):
            return EmbeddedAudio, (value.name, partial(bytes, value.read()))
        return NotImplemented


def _send_message(kind: Literal["result", "error", "function", "call"], payload: object) -> None:
    if get_world_size() > 1:
        torch.save((kind, payload), data := io.BytesIO(), _override_pickle(Pickler=_Pickler), pickle.HIGHEST_PROTOCOL)
        _broadcast_bytes(data.getvalue())


def _broadcast_bytes(data: bytes) -> bytes:
    distributed.broadcast_object_list(message := [data], 0, device=torch.device("cpu"))
    return message[0]


def _override_pickle(**classes: type) -> Any:
    """Return a stand-in for the `pickle` module, which is how `torch.save` and `torch.load` accept other classes."""
    return SimpleNamespace(**vars(pickle) | classes)
