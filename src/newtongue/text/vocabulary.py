"""The output symbols of a CTC model."""

from dataclasses import dataclass

BLANK_TOKEN = ""
# The blank's id in every language of a model directory. A pretrained checkpoint may use another id.
DEFAULT_BLANK_ID = 0
# This many tokens almost always means Chinese, Japanese or Korean.
MIN_CJK_VOCABULARY_SIZE = 500


@dataclass(frozen=True)
class Vocabulary:
    """`tokens[i]` is the text of output `i`. The blank and all other special tokens are the empty string."""

    tokens: tuple[str, ...]
    blank_id: int = DEFAULT_BLANK_ID
