import gzip
import itertools
import json
import math
import shutil
from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from training_utils import read_state

from newtongue import DataError
from newtongue.data import read_text, read_utterances
from newtongue.inference import beam_search
from newtongue.inference.beam_search import BeamSearchDecoder, prepare_scores
from newtongue.inference.evaluation import TranscriptPair, compute_detailed_score, count_confusions
from newtongue.inference.greedy import convert_path_to_words, decode_greedy
from newtongue.inference.search_kernels import MIN_EOS_LOG_PROB, advance_state
from newtongue.models.config import FusionWeights, LanguageConfig
from newtongue.pipelines import finalization
from newtongue.results import Score
from newtongue.text import arpa
from newtongue.text.language_model import HOTWORD_BONUS, LanguageModel, SymbolTable, build_hotword_automaton
from newtongue.text.ngram import BOS_ID, EOS_ID, estimate_ngram
from newtongue.text.normalizer import Orthography
from newtongue.training.data.dataset import LanguageDataset
from newtongue.training.data.example import Example
from newtongue.training.postprocess import language_model
from newtongue.training.postprocess.language_model import (
    LanguageModelPair,
    build_language_models,
    get_grid_weights,
    tune_fusion,
)

LETTERS = ("", " ", "a", "b")
SYMBOL_TABLE = SymbolTable(LETTERS, Orthography())
# "aa b", with "ab b" a close second.
AMBIGUOUS_PROBS = [
    [1.0, 0, 0, 0],
    [0, 0, 1, 0],
    [1, 0, 0, 0],
    [0, 0, 0.55, 0.45],
    [0, 1, 0, 0],
    [0, 0, 0, 1],
    [1, 0, 0, 0],
]


def train_language_model(*lines):
    return LanguageModel.train([segment for line in lines for segment in SYMBOL_TABLE.encode_line(line)], SYMBOL_TABLE)


def create_decoder(lines, fusion):
    return BeamSearchDecoder.create(train_language_model(*lines), fusion, SYMBOL_TABLE)


def score_symbols(automaton, symbols):
    """Return each symbol's score, starting from the root, and the final node."""
    scores, node = [], 0
    for symbol in symbols:
        score, node = advance_state(automaton, node, symbol)
        scores.append(float(score))
    return scores, node


def decode_probs(probs, decoder=None):
    logits = torch.tensor(probs).clamp(min=1e-6).log()
    return convert_path_to_words(*(decoder.decode(logits) if decoder else decode_greedy(logits)), LETTERS)


@given(
    st.lists(st.lists(st.integers(2, 5), max_size=12), min_size=1, max_size=30), st.lists(st.integers(2, 6), max_size=5)
)
def test_probabilities_sum_to_one_after_any_history(sentences, history):
    ngram = estimate_ngram(sentences, 4, vocabulary_size=6)
    node = score_symbols(ngram, [BOS_ID, *history])[1]
    total = sum(math.exp(advance_state(ngram, node, symbol)[0]) for symbol in (EOS_ID, 2, 3, 4, 5, 6))
    assert total == pytest.approx(1, abs=1e-4)


def test_kneser_ney_matches_closed_form():
    """Symbols 2, 3 and EOS each have one left context, and the bigram (2, 3) occurs twice. Discounts are 0.5 and 1."""
    unigram_prob = (1 - 0.5) / 3 + (3 * 0.5 / 3) / 4
    scores, _ = score_symbols(estimate_ngram([[2, 3], [2, 3]], 2, 4), [2, 3])
    assert math.exp(scores[1]) == pytest.approx((2 - 1) / 2 + unigram_prob / 2)


@pytest.mark.parametrize("seed", range(12))
def test_unpruned_beam_search_equals_brute_force(seed, monkeypatch):
    monkeypatch.setattr(beam_search, "MIN_BEAM_THRESHOLD", 1000.0)
    decoder = create_decoder(["ab ba", "a ab", "bb ab a"], FusionWeights(0.8, 0.7, 0.4))
    model = decoder.language_model
    log_probs, top_labels = prepare_scores(torch.randn(5, 4, generator=torch.Generator().manual_seed(seed)))
    acoustic_probs = defaultdict(float)
    for path in itertools.product(range(4), repeat=5):
        labels = tuple(label for label, _ in itertools.groupby(path) if label)
        acoustic_probs[labels] += math.exp(log_probs[range(5), path].sum())
    word_ids = {word: node + 1 for node, word in enumerate(model.lexicon.list_sequences()) if word}

    def score_text(labels):
        symbols = [label + 1 for label in labels]
        letter_scores = score_symbols(model.letters, [BOS_ID, *symbols, EOS_ID])[0][1:]
        letter_scores[-1] = max(letter_scores[-1], MIN_EOS_LOG_PROB)
        total, start, node = 0, 0, score_symbols(model.words, [BOS_ID])[1]
        for end in [*(index for index, symbol in enumerate(symbols) if symbol == SYMBOL_TABLE.space_id), len(symbols)]:
            word = tuple(symbols[start:end])
            word_score, node = advance_state(model.words, node, word_ids[word]) if word in word_ids else (0, 0)
            word_prob = math.exp(word_score) if node else 0
            total += math.log(0.4 * word_prob + 0.6 * math.exp(sum(letter_scores[start : end + 1])))
            start = end + 1
        return 0.8 * total + 0.7 * len(labels)

    expected = max(acoustic_probs, key=lambda labels: math.log(acoustic_probs[labels]) + score_text(labels))
    assert tuple(decoder.search((log_probs, top_labels), width=400)) == expected


@pytest.mark.parametrize(("width", "expected"), [(1, "aa b"), (2, "ab b")])
def test_beam_keeps_the_best_width_hypotheses(width, expected):
    """At frame 2, "aa" leads "ab" by more than their difference in bonus, so a width of 1 prunes the hotword."""
    probs = torch.eye(4)[[2, 0, 2, 1, 3]]
    probs[2] = torch.tensor([0, 0, 0.97, 0.03])
    decoder = BeamSearchDecoder.create(None, None, SYMBOL_TABLE, list(SYMBOL_TABLE.encode_line("ab b")))
    assert SYMBOL_TABLE.decode(decoder.search(prepare_scores(probs.clamp(min=1e-9).log()), width) + 1) == expected


@pytest.mark.parametrize(("lm_weight", "expected"), [(1, "aa"), (10, "ab")])
def test_high_lm_weight_corrects_a_confident_acoustic_error(lm_weight, expected):
    logits = torch.tensor([[-99.0, -99, 0, -99], [0, -99, -99, -99], [-99, -99, 0, -20]])
    decoder = create_decoder(["ab", "ab ab"], FusionWeights(lm_weight, 0, 0))
    assert SYMBOL_TABLE.decode(decoder.search(prepare_scores(logits)) + 1) == expected


def test_ngram_resolves_ambiguity_and_keeps_word_times_and_confidences():
    text, words = decode_probs(AMBIGUOUS_PROBS, create_decoder(["ab ab", "ab"], FusionWeights(0.5, 0.5, 0.3)))
    assert decode_probs(AMBIGUOUS_PROBS)[0] == "aa b"
    assert text == "ab b"
    assert [(word.start, word.end, word.confidence) for word in words] == [(0.02, 0.08, 0.819), (0.1, 0.12, 0.3)]


def test_oov_word_has_low_confidence_even_if_it_shares_a_prefix_with_a_known_word():
    decoder = create_decoder(["ab abba"], FusionWeights(0.1, 0, 0.3))
    probs = torch.eye(4)[[2, 2, 3, 1, 2, 3, 0, 3, 1, 1, 2, 3, 0, 3, 2, 0, 1, 2, 3, 2]].tolist()
    confidences = {word.word: word.confidence for word in decode_probs(probs, decoder)[1]}
    assert confidences == {"ab": 1, "abb": 0.3, "abba": 1, "aba": 0.3}


@pytest.mark.parametrize(("hotword", "expected"), [("AB", "ab b"), ("aba", "aa b")])
def test_hotword_resolves_ambiguity_only_on_a_complete_match(hotword, expected):
    decoder = BeamSearchDecoder.create(None, None, SYMBOL_TABLE, list(SYMBOL_TABLE.encode_line(hotword)))
    assert decode_probs(AMBIGUOUS_PROBS, decoder)[0] == expected


@given(st.lists(st.text("ab", min_size=1, max_size=3), max_size=6))
def test_hotword_bonus_counts_only_complete_words(words):
    hotwords = ("ab", "abb")
    automaton = build_hotword_automaton(map(SYMBOL_TABLE.encode_word, hotwords), SYMBOL_TABLE.space_id)
    symbols = [LETTERS.index(letter) + 1 for letter in f" {' '.join(words)} "]
    expected = HOTWORD_BONUS * sum(len(word) for word in words if word in hotwords)
    assert sum(score_symbols(automaton, [*symbols, EOS_ID])[0]) == pytest.approx(expected)


def test_encode_line_splits_at_oov_letters():
    latin = SymbolTable(LETTERS, Orthography())
    assert [latin.decode(segment) for segment in latin.encode_line("Ab, ba! axb b 7")] == ["ab ba", "b"]
    assert latin.oov_count == 2
    han = SymbolTable(("", "中", "文"), Orthography())
    assert [han.decode(segment) for segment in han.encode_line("中文字文。中")] == ["中文", "文", "中"]


@pytest.mark.parametrize("unit", ["letters", "words"])
def test_arpa_round_trips_and_rejects_malformed_files(unit):
    model = train_language_model("ab ba", "a ab", "bb ab a", "ab ba a")
    text = arpa.format_arpa(model, SYMBOL_TABLE)[unit]
    reloaded = arpa.read_arpa(text.replace("\n", "\r\n"), "x", train_language_model("b"), SYMBOL_TABLE)
    assert arpa.is_arpa(text)
    assert arpa.format_arpa(reloaded, SYMBOL_TABLE)[unit] == text
    for malformed, message in [(text[:-30], "truncated|expected a number"), (text.replace("-99.0", "x"), r"line \d+")]:
        with pytest.raises(DataError, match=message):
            arpa.read_arpa(malformed, "x", model, SYMBOL_TABLE)


def test_tuning_ngram_excludes_validation_sentences(tone_corpora):
    dataset = LanguageDataset.from_utterances("one", read_utterances(tone_corpora / "one" / "train.tsv"), Orthography())
    long_sentence = "ab cd eab cde abcd dcba"
    dataset.held_out = [*dataset.split.validation, Example(None, tuple(long_sentence), "one")]
    lines = [*(f"{example.text.upper()}." for example in dataset.split.validation), f"ee {long_sentence} ee"]
    config = LanguageConfig("head", 1, dataset.vocabulary)
    base, extended = (build_language_models(dataset, config, texts) for texts in ([], [("text", "\n".join(lines))]))
    assert all(np.array_equal(*pair) for pair in zip(base.held_out.letters, extended.held_out.letters, strict=True))
    assert len(extended.full.letters.symbols) > len(base.full.letters.symbols) > len(base.held_out.letters.symbols)


def tune_on_ambiguous_clip(reference, has_time):
    """Tune on one clip that greedy decoding reads as "aa b", with a language model that prefers "ab b"."""
    model, logits = train_language_model("ab ab", "ab", "ab b"), torch.tensor(AMBIGUOUS_PROBS).clamp(min=1e-6).log()
    models, config = LanguageModelPair(SYMBOL_TABLE, model, model), LanguageConfig("head", 1, LETTERS)
    return tune_fusion(models, config, [logits], [reference], lambda: has_time)


@pytest.mark.parametrize("has_time", [True, False])
def test_tuning_tries_only_the_initial_weights_without_time(monkeypatch, has_time):
    search, searched_weights = BeamSearchDecoder.search, set()

    def record_weights(decoder, *arguments):
        searched_weights.add(decoder.fusion)
        return search(decoder, *arguments)

    monkeypatch.setattr(BeamSearchDecoder, "search", record_weights)
    weights, score = tune_on_ambiguous_clip("ab b", has_time)
    assert (weights, score.cer) == (get_grid_weights(language_model.SMALL_WEIGHT_INDEX, 0), 0)
    assert (searched_weights != {weights}) == has_time


def test_tuning_returns_none_if_greedy_decoding_does_as_well():
    """Both "aa b" and "ab b" are one substitution from the reference."""
    assert tune_on_ambiguous_clip("ac b", has_time=True) is None


def test_fusion_is_disabled_if_it_does_not_reduce_cer(train_model, tmp_path, monkeypatch):
    monkeypatch.setattr(language_model, "get_grid_weights", lambda *_: FusionWeights(30, 0, 0.3))
    result = train_model(tmp_path, "one")[1].languages["one"]
    assert result.cer < 0.1
    assert result.beam is None
    assert read_state(tmp_path).languages["one"].fusion is None


def test_export_omits_recordings_and_includes_ngrams_only_on_request(
    run, backbone, train_model, tone_corpora, tmp_path, monkeypatch, caplog
):
    # An excessive weight makes beam search differ from greedy decoding.
    monkeypatch.setattr(finalization, "tune_fusion", lambda *_: (FusionWeights(30, 0, 0.3), Score(0, 0, 1)))
    (text_path := tmp_path / "text.txt").write_text("Edcba edcba.\n")
    model_dir, test_table = tmp_path / "model", tone_corpora / "one" / "test.tsv"
    run(
        "add",
        model_dir,
        f"one={tone_corpora}/one/train.tsv",
        "--backbone",
        backbone,
        "--steps",
        60,
        "--text",
        text_path,
    )
    greedy, beam = (run("transcribe", model_dir, test_table, *options).out for options in (["--greedy"], []))
    assert greedy != beam

    weight_file_counts = {}
    for name, options, expected in [("default", [], greedy), ("with_ngram", ["--ngram"], beam)]:
        run("export", model_dir, tmp_path / name, *options)
        assert {path.name for path in (tmp_path / name).iterdir()} == {
            "README.md",
            "backbones",
            "model.json",
            "weights",
        }
        assert run("transcribe", tmp_path / name, test_table).out == expected
        weight_file_counts[name] = len(list((tmp_path / name / "weights").iterdir()))
    assert weight_file_counts["with_ngram"] == weight_file_counts["default"] + 1
    assert "| one | head |" in (tmp_path / "default" / "README.md").read_text()
    assert "exists" in run("export", model_dir, tmp_path / "default", status=2).err

    run("export", model_dir, tmp_path / "arpa", "--format", "arpa")
    arpa_path = tmp_path / "arpa" / "one.words.arpa"
    assert "edcba edcba" in arpa_path.read_text()
    other_model, _ = train_model(tmp_path / "other", "one", steps=40, text=f"one={arpa_path}")
    other_model.export(tmp_path / "reexported", "arpa")
    assert (tmp_path / "reexported" / "one.words.arpa").read_text() == arpa_path.read_text()

    shutil.rmtree(model_dir / "private")
    assert run("transcribe", model_dir, test_table).out == greedy
    assert "n-gram is missing" in caplog.text


def test_detailed_score_has_intervals_speakers_and_worst_utterances(run, trained_model_dir, tone_corpora):
    pairs = [
        TranscriptPair("ẹ́kọ̀ ba", "ẹkọ̀ ba", "1", "x"),
        *[TranscriptPair("abcd", "abcd", "2", "y")] * 8,
        TranscriptPair("abcd", "axyzd", "3", "y"),
    ]
    score = compute_detailed_score(pairs)
    assert score.cer == 4 / 44
    assert score.cer_without_tones == 3 / 42
    assert 0 <= score.cer_interval[0] < score.cer < score.cer_interval[1] < 0.3
    assert {speaker: result.cer for speaker, result in score.speakers.items()} == {"x": 1 / 8, "y": 3 / 36}
    worst = [(error.origin, error.differences) for error in score.worst]
    assert worst == [("3", "a[bc→xyz]d"), ("1", "ẹ[\u0301→]kọ̀ ba")]
    assert count_confusions([TranscriptPair("aba", "aca"), TranscriptPair("b", "")]) == {("b", "c"): 1, ("b", ""): 1}
    output = run("evaluate", trained_model_dir, tone_corpora / "one" / "test.tsv", "--json").out
    assert "cer_interval" in json.loads(output)["languages"]["one"]


def test_exported_letter_ngram_has_order_6_and_is_normalized():
    model = train_language_model("abab baba abba", "abba abab baab", "baba abab aabb")
    text = arpa.format_arpa(model, SYMBOL_TABLE)["letters"]
    assert "ngram 6=" in text
    assert "ngram 7=" not in text
    letters = arpa.read_arpa(text, "x", model, SYMBOL_TABLE).letters
    for node in range(len(letters.symbols)):
        total = sum(math.exp(advance_state(letters, node, symbol)[0]) for symbol in (EOS_ID, 2, 3, 4))
        assert total == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("space", ["\u00a0", "\u2028"])
def test_arpa_token_may_contain_unicode_whitespace(space):
    text = f"\\data\\\nngram 1=2\n\n\\1-grams:\n-1\tab\t-0.1\n-1\tba{space}?\t-0.2\n\n\\end\\\n"
    model = arpa.read_arpa(text, "x", train_language_model("b"), SYMBOL_TABLE)
    assert len(model.words.symbols) == 3


def test_hotword_list_on_one_line_is_split_into_phrases():
    assert list(map(SYMBOL_TABLE.decode, SYMBOL_TABLE.encode_phrases("ab, b a;bb\ta"))) == ["ab", "b a", "bb", "a"]


def test_overlong_hotword_phrase_is_rejected():
    with pytest.raises(DataError, match="one word or phrase per line"):
        build_hotword_automaton(SYMBOL_TABLE.encode_phrases("ab " * 400), SYMBOL_TABLE.space_id)


def test_gzip_text_is_limited_by_its_decompressed_size(tmp_path):
    (path := tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"ab ba\n" * 200_000))
    assert len(read_text(path)) == 1_200_000
    with pytest.raises(DataError, match="more than 1 MB"):
        read_text(path, 10**6)
