"""The values of the `status` and `case_status` columns of results.csv."""

REVIEW = "review"
UNASSESSED = "unassessed"
CLEARED = "cleared"
STATUSES = (REVIEW, UNASSESSED, CLEARED)
