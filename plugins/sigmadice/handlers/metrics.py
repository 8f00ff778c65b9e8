"""The summary of a run that `UncertaintyHandler` adds to its engine's metrics."""

import numpy as np
import pandas as pd

from sigmadice.measures.endpoints import compute_endpoints
from sigmadice.review.status import count_case_statuses


def compute_run_metrics(results: pd.DataFrame) -> dict[str, float]:
    """Compute the means that a run logs.

    Args:
        results: results.csv.

    Returns:
        `agreement`, and the fractions of cases `review_rate`, `unassessed_rate` and `cleared_rate`. With labels also
        `dice_mean`, `sigma_data`, `sigma_case` and `miss_rate`, over the rows whose label contains the class.
        An undefined value is omitted.
    """
    if results.empty:
        return {}
    metrics = {
        "agreement": results["agreement"].astype(float).mean(),
        "review_rate": results.groupby("case")["review"].any().mean(),
    }
    status_counts = count_case_statuses(results)
    for status in ("unassessed", "cleared"):
        metrics[f"{status}_rate"] = status_counts[status] / sum(status_counts.values())
    if "dice" in results:
        pooled = compute_endpoints(results, group_by=()).iloc[0]
        metrics |= {
            "dice_mean": pooled["dice_mean"],
            # Per class, so that differences between the classes do not count as spread between the cases.
            "sigma_data": compute_endpoints(results)["sigma_data"].mean(),
            "sigma_case": pooled["sigma_case"],
            "miss_rate": pooled["miss_rate"],
        }
    return {name: float(value) for name, value in metrics.items() if np.isfinite(value)}
