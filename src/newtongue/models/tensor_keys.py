"""The map from `state_dict` keys to stored tensor names, which are part of the model directory format."""

# Attribute name -> stored name, for each dot-separated component of a key. Every attribute is listed, so renaming one
# raises `KeyError` instead of changing the format. The stored names must never change.
STORED_NAMES = {
    # LanguageModule, PumaSharedModule, PumaLanguageModule
    "adapters": "adapters",
    "head": "head",
    "output": "output",
    "shift": "shift",
    "token": "token",
    "ulp": "ulp",
    # Adapter
    "linear_1": "linear_1",
    "linear_2": "linear_2",
    # CtcHead
    "convs": "convs",
    "mean": "mean",
    "norm": "norm",
    "norms": "norms",
    "projection": "project",
    "scale": "scale",
    # OutputLayer and PyTorch's layers
    "bias": "bias",
    "tied_weight": "traits",
    "weight": "weight",
    # Ulp, UlpBlock
    "attention_norm": "attention_norm",
    "blocks": "blocks",
    "down_proj": "narrow",
    "feed_forward_norm": "feed_forward_norm",
    "gate_up_proj": "widen",
    "input_proj": "into",
    "out_proj": "merge",
    "output_proj": "out",
    "qkv_proj": "qkv",
    # MoeLora, MoeLoraLayer, Lora
    "down": "down",
    "fc1": "widen",
    "fc2": "narrow",
    "layers": "layers",
    "router": "router",
    "up": "up",
}


def get_stored_key(state_dict_key: str) -> str:
    """Return the stored tensor name, such as `layers.0.widen.up` for `layers.0.fc1.up`."""
    return ".".join(name if name.isdigit() else STORED_NAMES[name] for name in state_dict_key.split("."))
