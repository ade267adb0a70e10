import pytest

from newtongue.text.normalizer import Orthography


@pytest.mark.parametrize(
    "text",
    [
        *("sela [laughs] vonu", "sela <noise> vonu", "sela ((door)) vonu", "sela {breath} vonu", "sela[laughs]vonu"),
        *("sela (laughs) vonu", "sela (rires) vonu", "sela *coughs* vonu", "[door [far] slams] sela vonu"),
        *("sela (.) vonu (0.5)", "[00:01:02] sela vonu #00:01:05-3#", "♪ sela vonu ♪", "<i>sela</i> <b>vo</b>nu"),
        *("se[la] vonu", "se<l>a (vo)nu", "s(e)la vo(.)nu", "se=la vo~nu", "sela-Ø ∅-vonu"),
        *("<p:> se<<wip>>la <<fp>> <<pr>vonu>", "<<laughing> sela> vonu", "<<sela vonu>>"),
        *("*MOT:\t<sela> [/] &=laughs &-vonu [: xxx] +...", "sela@c 0is vonu@s:eng . \x150_900\x15"),
    ],
)
def test_markup_is_removed_and_counted(text):
    parsed = Orthography().parse(text)
    assert (parsed.text, parsed.skip_reason) == ("sela vonu", None)
    assert parsed.markup


@pytest.mark.parametrize(
    "mark",
    [
        *("xxx-ka", "早xxx好", "(not audible)"),
        *("xxx", "XXX", "Xxx", "xx", "yyy", "www", "???", "****", "<unk>", "[UNK]", "<<ui>>", "<<fm>>", "<<xxx>>"),
        *("(unclear)", "[inaudible 00:12]", "(unverständlich)", "(?)", "( )", "(( ))", "[...]", "<SPOKEN_NOISE>"),
    ],
)
def test_transcript_with_untranscribed_speech_is_skipped(mark):
    assert "marks speech that the transcript lacks" in Orthography().parse(f"sela {mark} vonu").skip_reason


@pytest.mark.parametrize(
    ("text", "speaker"),
    [
        ("EVA: sela vonu", "EVA"),
        ("B: sela A: vonu", "B"),
        ("Speaker 1: sela\nSpeaker 2: vonu", "Speaker 1"),
        (">> EVA MARÍA: SELA VONU", "EVA MARÍA"),
        ("[00:05] EVA (whispering): sela vonu", "EVA"),
    ],
)
def test_speaker_label_names_the_speaker(text, speaker):
    parsed = Orthography().parse(text)
    assert (parsed.text, parsed.speaker) == ("sela vonu", speaker)


def test_speaker_label_before_an_event_leaves_no_transcript():
    assert Orthography().parse("EVA: [laughs]").skip_reason == "it has no transcript, only markup"


def test_note_does_not_split_a_script_without_spaces():
    assert Orthography().normalize("早上[笑]好（笑）啊") == "早上好啊"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sela (in the music hall) vonu", "sela in the music hall vonu"),
        ("sela (foreign minister) (1990)", "sela foreign minister 1990"),
        ("sela(vonu kito)", "sela vonu kito"),
        ("taxxxa xxxa siglo XX", "taxxxa xxxa siglo xx"),
        ("ya ce: sela", "ya ce sela"),
        ("Sela: vonu", "sela vonu"),
        ("SELA: VONU KITO", "sela vonu kito"),
        ("0a sela", "0a sela"),
    ],
)
def test_text_that_resembles_markup_is_kept(text, expected):
    parsed = Orthography().parse(text)
    assert (parsed.text, parsed.markup) == (expected, [])


@pytest.mark.parametrize(
    ("letter", "text"),
    [("x", "se xxx"), ("=", "se=la"), ("a~", "sela~"), ("ø", "se-ø"), ("<", "se<l"), ("[", "[la"), ("@", "se@l@s:en")],
)
def test_declared_letter_is_not_markup(letter, text):
    parsed = Orthography((letter,)).parse(text)
    assert (parsed.text, parsed.markup) == (text, [])


def test_declared_length_mark_is_not_a_speaker_label():
    assert Orthography((":",)).normalize("A: sela") == "a: sela"


def test_keep_markup_treats_markup_as_text():
    parsed = Orthography(keep_markup=True).parse("EVA: se=la [laughs] xxx")
    assert (parsed.text, parsed.skip_reason) == ("eva se=la laughs xxx", None)
