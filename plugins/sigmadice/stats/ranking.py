"""Risk-coverage curves: how well a confidence score ranks accurate cases before inaccurate ones."""

import numpy as np
from numpy.typing import ArrayLike


def compute_risk_coverage(confidence: ArrayLike, risk: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Compute the risk-coverage curve of n cases.

    Tied cases each get their mean risk, which gives the expected curve over their possible orders.

    Args:
        confidence: shape (n,). NaN ranks last.
        risk: shape (n,), such as 1 - Dice.

    Returns:
        For k = 1..n, the coverage k / n and the mean risk of the k most confident cases, each of shape (n,).
    """
    risks = np.asarray(risk, dtype=float)
    # np.unique sorts in ascending order, with NaN last.
    sort_keys = -np.asarray(confidence, dtype=float)
    _, tie_indices, tie_sizes = np.unique(sort_keys, return_inverse=True, return_counts=True)
    sorted_risks = np.repeat(np.bincount(tie_indices, risks) / tie_sizes, tie_sizes)
    retained_counts = np.arange(1, len(risks) + 1)
    return retained_counts / len(risks), sorted_risks.cumsum() / retained_counts


def compute_aurc(confidence: ArrayLike, risk: ArrayLike) -> float:
    """Compute the area under the risk-coverage curve: the mean over k of the k most confident cases' mean risk.

    Args:
        confidence: shape (cases,). NaN ranks last.
        risk: shape (cases,), such as 1 - Dice.

    Returns:
        The area, or NaN with no cases. Lower is better, and an uninformative score gives the mean risk.
    """
    _, mean_risks = compute_risk_coverage(confidence, risk)
    return float(mean_risks.mean()) if mean_risks.size else float("nan")
