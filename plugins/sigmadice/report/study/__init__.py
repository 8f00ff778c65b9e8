"""The report of a synthetic-data study, built from the study's tables alone."""

from sigmadice.report.study.writer import write_study_report

__all__ = ["write_study_report"]
