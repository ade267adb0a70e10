"""Accuracy and speed of `search`. Both write to the model's index, so pass a copy of a model of one language.

python benchmarks/search.py accuracy MODEL TABLE    # against searching the transcript
python benchmarks/search.py fit MODEL TABLE ...     # FEATURE_WEIGHTS, from pairs of a model and held-out clips
python benchmarks/search.py speed MODEL TABLE       # 100 hours, made of copies of the table's posteriors

The queries are the distinct words of five letters or more in the table's transcripts. Each is searched in every clip.
A clip's best hits are correct up to the number of times that its transcript has the word.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from harness import print_header, print_row, run_newtongue
from rapidfuzz.distance import Levenshtein
from rapidfuzz.process import cdist

from newtongue import Model
from newtongue.audio import Recording
from newtongue.config import SEARCH_THRESHOLD
from newtongue.data import read_utterances
from newtongue.inference.keyword_frames import Alphabet
from newtongue.inference.keyword_kernels import find_candidates
from newtongue.inference.keyword_search import FrameBatch, compute_features
from newtongue.storage.search_index import Block, Entry, delete_indexed_files

MIN_WORD_LENGTH = 5
MIN_SIMILARITY, MIN_SCORE = 0.5, 0.01


class Corpus:
    """A table's clips, indexed, with the word counts of their references."""

    def __init__(self, model_path, table):
        self.model, utterances = Model.open(model_path), read_utterances(table)
        (self.language,), self.searcher = self.model.languages, self.model.create_searcher()
        self.recordings = [utterance.audio for utterance in utterances]
        orthography = self.model.get_orthography(self.language)
        self.references = [Counter(orthography.normalize(utterance.text).split()) for utterance in utterances]
        counts = {
            word: count for word, count in sum(self.references, Counter()).items() if len(word) >= MIN_WORD_LENGTH
        }
        self.words, self.occurrence_count = sorted(counts), sum(counts.values())
        self.model.search(self.recordings, self.words[0])
        with self.searcher.open_index() as index:
            self.tokens, self.blocks = index.tokens, list(index.iter_blocks(index.resolve_entries(self.recordings)))
        self.batch = FrameBatch(self.blocks, Alphabet(self.tokens[self.language]))
        self.seconds = sum(recording.read_info().seconds for recording in self.recordings)

    def judge_hits(self, hits):
        """Return whether each `(score, word, clip)` is correct."""
        seen, is_correct = Counter(), np.zeros(len(hits), bool)
        for index in sorted(range(len(hits)), key=lambda index: -hits[index][0]):
            _, word, clip = hits[index]
            seen[word, clip] += 1
            is_correct[index] = seen[word, clip] <= self.references[clip][word]
        return is_correct

    def compute_curve(self, hits):
        """Return the thresholds in descending order, and the precision and recall at each."""
        scores, is_correct = np.array([hit[0] for hit in hits]), self.judge_hits(hits)
        thresholds = np.unique(scores)[::-1]
        is_kept = scores >= thresholds[:, None]
        correct_counts = (is_kept & is_correct).sum(1)
        return thresholds, correct_counts / is_kept.sum(1), correct_counts / self.occurrence_count

    def search_transcripts(self):
        """Return hits whose score is the word's similarity to a word of the n-gram's transcript, by edit distance."""
        transcripts = [self.batch.decode_transcript(*pair) for pair in itertools.pairwise(self.batch.offsets)]
        clips, words = zip(
            *((clip, word) for clip, text in enumerate(transcripts) for word in text.split()), strict=True
        )
        similarities = cdist(self.words, words, scorer=Levenshtein.normalized_similarity)
        pairs = np.argwhere(similarities >= MIN_SIMILARITY)
        return [(similarities[row, column], self.words[row], clips[column]) for row, column in pairs]


def measure_accuracy(corpus):
    clips = {str(recording): clip for clip, recording in enumerate(corpus.recordings)}
    hits = corpus.model.search(corpus.recordings, corpus.words, threshold=MIN_SCORE)
    thresholds, precisions, recalls = corpus.compute_curve([(hit.score, hit.query, clips[hit.audio]) for hit in hits])
    _, text_precisions, text_recalls = corpus.compute_curve(corpus.search_transcripts())
    print(
        f"{corpus.language}: {len(corpus.words)} words, said {corpus.occurrence_count} times in {corpus.seconds:.0f} s"
    )

    def print_scores(name, precision, recall):
        """Also print the misses of both methods at this precision or higher."""
        f1 = 2 * precision * recall / (precision + recall)
        curves = ((precisions, recalls), (text_precisions, text_recalls))
        best_recalls = [
            all_recalls[all_precisions >= precision].max(initial=0) for all_precisions, all_recalls in curves
        ]
        miss_counts = [round((1 - value) * corpus.occurrence_count) for value in best_recalls]
        print_row(name, f"{precision:.3f}", f"{recall:.3f}", f"{f1:.3f}", *miss_counts)

    print_header("method", "precision", "recall", "F1", "misses of search", "misses in the transcript")
    print_scores("transcript, exact", text_precisions[0], text_recalls[0])
    best = (text_precisions * text_recalls / (text_precisions + text_recalls)).argmax()
    print_scores("transcript, best edit distance", text_precisions[best], text_recalls[best])
    for threshold in (0.8, SEARCH_THRESHOLD, 0.1):
        row = np.flatnonzero(thresholds >= threshold)[-1]
        print_scores(f"search, threshold {threshold}", precisions[row], recalls[row])


def fit_weights(corpora):
    features, targets = [], []
    for corpus in corpora:
        for word in corpus.words:
            query = corpus.searcher.parse_query(word, corpus.tokens).by_language[corpus.language]
            candidates = find_candidates(corpus.batch.frames, corpus.batch.offsets, query.pattern)
            features.append(compute_features(candidates, query))
            targets.append(corpus.judge_hits([(-item["cost"], word, item["recording"]) for item in candidates]))
    inputs, labels = torch.from_numpy(np.concatenate(features)), torch.from_numpy(np.concatenate(targets)).double()
    weights = inputs.new_zeros(inputs.shape[1], requires_grad=True)

    def compute_loss():
        weights.grad = None
        (loss := torch.nn.functional.binary_cross_entropy_with_logits(inputs @ weights, labels)).backward()
        return loss

    torch.optim.LBFGS([weights], max_iter=500, line_search_fn="strong_wolfe").step(compute_loss)
    print(weights.detach().numpy().round(2).tolist())


def replicate_posteriors(corpus, directory, file_count, hours):
    """Index `file_count` placeholder files as if they held the corpus's clips, repeated to `hours` in all."""
    clips_per_file = round(3600 * hours / file_count / (corpus.seconds / len(corpus.blocks)))
    clips = itertools.cycle(corpus.blocks)
    recordings = [Recording(directory / f"{number}.wav") for number in range(file_count)]
    for recording in recordings:
        recording.path.write_text(str(recording.path))

    def create_blocks():
        blocks = [block for clip in itertools.islice(clips, clips_per_file) for block in clip]
        # An indexing run on a CPU stores about one row per minute of audio.
        for group in itertools.batched(blocks, 12, strict=False):
            _, times, frames = zip(*group, strict=True)
            yield Block(corpus.language, b"".join(times), b"".join(frames))

    with corpus.searcher.open_index() as index:
        entries = index.resolve_entries(recordings)
        index.append_blocks((Entry(entry.id, None), list(create_blocks())) for entry in entries)
        return index.path, [recording.path for recording in recordings]


def measure_speed(corpus, file_counts, hours):
    """Times are the median over words at three quantiles of length."""
    by_length = sorted(corpus.words, key=len)
    words = [by_length[len(by_length) * tenths // 10] for tenths in (1, 5, 9)]
    print_header("files", "index, MB", "hits", "Model.search, CPU s", "command, CPU s", "command, s")
    for file_count in file_counts:
        with tempfile.TemporaryDirectory() as directory:
            index_path, paths = replicate_posteriors(corpus, Path(directory), file_count, hours)
            rows = []
            for word in words:
                start_seconds = time.process_time()
                hit_count = len(corpus.model.search(directory, word))
                call_seconds, child_seconds = time.process_time() - start_seconds, sum(os.times()[2:4])
                result = run_newtongue("search", corpus.model.name, directory, "--query", word, "--json")
                child_seconds = sum(os.times()[2:4]) - child_seconds
                rows.append((hit_count, call_seconds, child_seconds, result.seconds))
            medians = [round(statistics.median(column), 2) for column in zip(*rows, strict=True)]
            print_row(file_count, index_path.stat().st_size // 10**6, *medians)
            delete_indexed_files([index_path.parent], paths)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=("accuracy", "fit", "speed"))
    parser.add_argument("paths", metavar="MODEL TABLE", nargs="+")
    parser.add_argument("--files", type=int, nargs="+", default=[100, 6000, 36000])
    parser.add_argument("--hours", type=float, default=100)
    arguments = parser.parse_args()
    corpora = [Corpus(*pair) for pair in itertools.batched(arguments.paths, 2, strict=True)]
    if arguments.mode == "fit":
        return fit_weights(corpora)
    for corpus in corpora:
        if arguments.mode == "accuracy":
            measure_accuracy(corpus)
        else:
            measure_speed(corpus, arguments.files, arguments.hours)
    return None


if __name__ == "__main__":
    main()
