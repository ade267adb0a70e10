import string
import unicodedata
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from newtongue.metrics import compute_score
from newtongue.results import Score
from newtongue.text.normalizer import Orthography, join_words

FRAGMENTS = [
    *"aeẸọkʰİIıΣØ7０˧ \t\n'’ʼ-:.,|!?\"()[]<>=~*&\u0301\u0323\u0338\u200c\u200d\u200b\ufeff\u0640किሀ中ང་ﻻ",
    *("xxx", "ANA: ", "[laughs]", "<<fp>", "toka"),
]
TEXTS = st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join), min_size=5, max_size=5)
WORDS = st.text("aẹkʰŋक˧", min_size=1, max_size=2)
RULES = {
    "version-1": Orthography(version=1),
    "version-1-declared": Orthography(("a:", "!"), keep_case=True, version=1),
    "default": Orthography(),
    "declared": Orthography(("a:", "!", "||", "kʰ", ","), keep_case=True),
    "keep-markup": Orthography(keep_markup=True),
    "fitted": Orthography(dotless_i=True, speaker_labels="names", bracketed_speech=True),
}
for_each_rule = pytest.mark.parametrize("orthography", RULES.values(), ids=RULES)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Ya  kamata, ki!\n", "ya kamata ki"),
        ("हिन्दी भाषा।", "हिन्दी भाषा"),
        ("Ẹ\u0301 kú", "ẹ\u0301 kú"),
        ("kʰaː ma˥˩", "kʰaː ma˥˩"),
        ("Ab’ebyo ʼyan ng' ' x", "ab'ebyo 'yan ng' x"),
        ("daban-daban - ka:ma: ce", "daban-daban ka:ma ce"),
        ("|gam ||a", "|gam ||a"),
        ("\ufeffso\u00adft\u200f", "soft"),
        ("می\u200cروم", "می\u200cروم"),
        ("ሰላም፡ነው።", "ሰላም ነው"),
        ("?!", ""),
    ],
)
def test_default_normalization(text, expected, version):
    assert Orthography(version=version).normalize(text) == expected


@pytest.mark.parametrize(
    ("text", "version_1", "version_2"),
    [
        ("sela [laughs] <unk> vo", "sela laughs <unk> vo", "sela vo"),
        ("EVA: sela=vo", "eva sela=vo", "selavo"),
        ("se?la se.la", "se la se la", "sela sela"),
        ("İzmir", "i\u0307zmir", "izmir"),
        ("se˧-la˥", "se˧ la˥", "se˧-la˥"),
        ("བོད་སྐད།", "བོད སྐད", "བོད་སྐད"),
        ("جميـــل", "جميـــل", "جميل"),
    ],
)
def test_each_version_keeps_its_output(text, version_1, version_2):
    assert [Orthography(version=version).normalize(text) for version in (1, 2)] == [version_1, version_2]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("se55-la33 se⁵⁵-la se:'a se::la", "se55-la33 se⁵⁵-la se:'a se::la"),
        ("ո՞ւր", "ուր"),
        ('דו"ח ג׳יפ בית־ספר', "דו״ח ג'יפ בית־ספר"),
        ("ᠮᠣᠩ\u202fᠤᠨ", "ᠮᠣᠩ\u180eᠤᠨ"),
        ("အိမ်၌", "အိမ်၌"),
        ("ᏣᎳᎩ ΟΔΟΣ", "ᏣᎳᎩ οδος"),
        ("ﬁn ﻻ Ａ", "fin لا a"),
        ("ߊ\u07faߓ 葛\U000e0100 se\u200bla", "ߊߓ 葛 sela"),
        ("\u200cse\u200c \u200d അവന്\u200d", "se അവന്\u200d"),
        ("sela,vonu sela.Vonu", "sela vonu sela vonu"),
        ("se—la se...la se--la 3.5", "se la se la se la 3 5"),
        ("早上，好 早上,好 एक।दो ទៅ\u200bផ្ទះ", "早上 好 早上 好 एक दो ទៅ ផ្ទះ"),
    ],
)
def test_signs_of_other_scripts_and_separators(text, expected):
    assert Orthography().normalize(text) == expected


@pytest.mark.parametrize(
    ("transcripts", "expected"),
    [
        (["ILIK İKİ", "sıcak bir"], "ılık iki"),
        (["IT IS in İzmir", "this is his idea, if I think of it, in it"], "it is in izmir"),
        (["en ferie-ø", "en søster"], "en ferie-ø"),
        (["Eva: sela", "Omar: vonu", "vonu"], "sela"),
        (["Yace: sela", "vonu", "sela"], "yace sela"),
        (["EVA: SELA VONU", "OMAR: VONU SELA"], "sela vonu"),
        (["O: se:la", "Vo: se:la"], "o se:la"),
        (["A: se:la", "B: vo:nu"], "se:la"),
        (["[ʃela vɔnu]", "[vɔnu]"], "ʃela vɔnu"),
        (["sela (rooster)", "vonu (laughs)", "(coughs)"], "sela"),
        (["sela (vonu)", "(kito) vonu (laughs)"], "sela vonu"),
        (["[door slams]", "[noise]", "sela"], ""),
    ],
)
def test_fit_detects_the_conventions_of_a_corpus(transcripts, expected):
    assert Orthography().fit(transcripts).normalize(transcripts[0]) == expected


def test_fit_does_not_change_a_version_1_rule():
    assert Orthography(version=1).fit(["ılık", "Eva: sø"]) == Orthography(version=1)


@for_each_rule
@given(TEXTS)
def test_nfc_and_nfd_give_the_same_tokens(orthography, texts):
    for text in texts:
        composed, decomposed = (unicodedata.normalize(form, text) for form in ("NFC", "NFD"))
        assert orthography.tokenize(decomposed) == orthography.tokenize(composed)


@for_each_rule
@given(TEXTS)
def test_normalization_is_idempotent(orthography, texts):
    for text in texts:
        assert orthography.tokenize(orthography.normalize(text)) == orthography.tokenize(text)


@for_each_rule
def test_tokenize_agrees_with_parse_on_single_words(orthography):
    for word in ("sela", "Sela", "xxx", "kʰa", "ʼa", "ﬁn", "\u1112\u1161", "جميـل", "ሰላም", "ꮳꮃꭹ"):
        assert orthography.tokenize(word) == orthography.parse(word).tokens


@for_each_rule
@given(WORDS, WORDS)
def test_sign_inside_a_word_never_splits_it(orthography, left, right):
    """Version 1 has this property only for the signs that it keeps or ignores, and only between letters."""
    if orthography.version == 1:
        words = [f"{left}a{sign}a{right}" for sign in "'’-:·\u00ad\u200c\u200d"]
    else:
        signs = [*string.punctuation, *"’·“«‿¿\u055e\u0f0b\u00ad\u200b\u200c\u0640", "?!", ":'", "(a)", "[a]", "<a>"]
        words = [left + sign + right for sign in signs]
    assert [word for word in words if len(orthography.normalize(word).split()) != 1] == []


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["se", "la"], "se la"),
        (["早上", "好"], "早上好"),
        (["བོད", "སྐད"], "བོད་སྐད"),
        (["བོད་", "སྐད"], "བོད་སྐད"),
        (["བོད།", "སྐད"], "བོད། སྐད"),
    ],
)
def test_words_join_with_the_separator_of_their_script(words, expected):
    assert join_words(words) == expected


def test_declared_letters_are_single_tokens_by_longest_match():
    orthography = Orthography(("ts", "tsʰ", "!", "a:", "kʼ"))
    assert orthography.tokenize("Tsʰa: tsa !o k’") == ["tsʰ", "a:", " ", "ts", "a", " ", "!", "o", " ", "k'"]


def test_declared_homoglyph_stays_distinct():
    assert Orthography(("ʻ",)).normalize("ʻaʼa") == "ʻa'a"


def test_keep_case_preserves_case():
    assert Orthography(keep_case=True).normalize("tlhIngan Hol.") == "tlhIngan Hol"


def test_removed_characters_are_counted():
    removed = Counter()
    Orthography().tokenize("a, b, c!\u200f", removed)
    assert removed == {",": 2, "!": 1, "\u200f": 1}


def test_error_rates_are_total_edits_over_total_reference_length():
    assert compute_score([("ab cd", "ab c"), ("efg", "")]) == Score(cer=4 / 8, wer=2 / 3, utterances=2)
