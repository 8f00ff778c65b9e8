"""The worklist page of a run, and its summary.json."""
