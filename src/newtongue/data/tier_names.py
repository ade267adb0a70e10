"""The names of the tiers and copies that the writers create and the readers recognize."""

import re
from typing import Literal, get_args

# `checked` holds a person's marks. `draft` holds the fingerprints in a TextGrid, which has no header.
type TierRole = Literal["utterance", "word", "confidence", "checked", "draft"]

TIER_ROLES: tuple[TierRole, ...] = get_args(TierRole.__value__)
# In a new file a tier is named after its role. In a copy of the user's file, names start with this prefix.
ADDED_TIER_PREFIX = "newtongue"
# Appended to the stem of a filled copy that is in the directory of its original.
COPY_QUALIFIER = ".newtongue"
ADDED_TIER_PATTERN = re.compile(rf"{ADDED_TIER_PREFIX}(?: ({'|'.join(TIER_ROLES[1:])}))?((?: \d+)?(?:@.*)?)", re.DOTALL)
# ELAN's linguistic type for each role.
LINGUISTIC_TYPES: dict[TierRole, str] = {
    "utterance": "newtongue utterance",
    "word": "newtongue word",
    "confidence": "newtongue word",
    "checked": "newtongue checked",
}


def get_tier_name(utterance_tier_name: str, role: TierRole) -> str:
    """Return the name of the `role` tier that accompanies `utterance[@speaker]` or `newtongue[ 2][@speaker]`."""
    if role == "utterance":
        return utterance_tier_name
    match = ADDED_TIER_PATTERN.fullmatch(utterance_tier_name)
    return f"{ADDED_TIER_PREFIX} {role}{match[2]}" if match else role + utterance_tier_name.removeprefix("utterance")
