"""Training methods. Each decides which modules a language gets, and which of them train in which stage.

By default, every method starts with a head on cached features, whose steps cost about a tenth as much as steps
through the backbone, so that the slow stage starts from a recognizer that already works.
"""

from newtongue.training.methods.adapter import AdapterMethod
from newtongue.training.methods.base import Method
from newtongue.training.methods.head import HeadMethod
from newtongue.training.methods.lamer import LamerMethod, PumaLamerMethod
from newtongue.training.methods.lora import AutoMethod, LoraMethod
from newtongue.training.methods.puma import PumaMethod

__all__ = ["METHOD_CLASSES", "HeadMethod", "Method"]

METHOD_CLASSES: dict[str, type[Method]] = {
    "auto": AutoMethod,
    "head": HeadMethod,
    "lora": LoraMethod,
    "adapter": AdapterMethod,
    "puma": PumaMethod,
    "lamer": LamerMethod,
    "puma+lamer": PumaLamerMethod,
}
