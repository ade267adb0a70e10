"""Binary logistic regression on categorical features, with an L2 penalty."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np

SWEEP_COUNT = 12
# A full Newton step overshoots where the probabilities are near 0 or 1.
MAX_STEP = 1.0
# Smaller weights are not stored.
MIN_WEIGHT = 0.03

# For each feature template, its value in every example.
type FeatureColumns = Sequence[Sequence[str]]


class Classifier(msgspec.Struct, frozen=True):
    """`weights` maps the values of each feature template to log-odds. `prior` is the log-odds with no features."""

    prior: float
    bias: float
    weights: list[dict[str, float]]

    @classmethod
    def train(cls, columns: FeatureColumns, labels: Sequence[bool], penalty: float) -> Classifier:
        """Fit by block coordinate descent. An example has one value per template, so each Hessian is diagonal."""
        targets = np.array(labels, float)
        bias = prior = math.log((targets.sum() + 0.5) / (len(targets) - targets.sum() + 0.5))
        vocabularies = [{value: index for index, value in enumerate(dict.fromkeys(column))} for column in columns]
        value_ids = [
            np.fromiter(map(vocabulary.__getitem__, column), np.intp, len(targets))
            for vocabulary, column in zip(vocabularies, columns, strict=True)
        ]
        weights = [np.zeros(len(vocabulary)) for vocabulary in vocabularies]
        logits = np.full(len(targets), bias)
        # The bias is a template with one value.
        bias_weight = np.zeros(1)
        blocks = [*zip(value_ids, weights, strict=True), (np.zeros(len(targets), np.intp), bias_weight)]
        for ids, block in blocks * SWEEP_COUNT:
            probabilities = 1 / (1 + np.exp(-logits))
            gradient = np.bincount(ids, probabilities - targets, len(block)) + penalty * block
            curvature = np.bincount(ids, probabilities * (1 - probabilities), len(block)) + penalty
            step = np.clip(gradient / curvature, -MAX_STEP, MAX_STEP)
            block -= step
            logits -= step[ids]
        tables = [
            {
                value: round(weight, 2)
                for value, weight in zip(vocabulary, block.tolist(), strict=True)
                if abs(weight) >= MIN_WEIGHT
            }
            for vocabulary, block in zip(vocabularies, weights, strict=True)
        ]
        return cls(round(prior, 2), round(bias + bias_weight.item(), 2), tables)

    def compute_logits(self, columns: FeatureColumns) -> list[float]:
        """Return the log-odds of each example."""
        terms = [
            [table.get(value, 0.0) for value in column] for table, column in zip(self.weights, columns, strict=True)
        ]
        return [self.bias + sum(row) for row in zip(*terms, strict=True)]
