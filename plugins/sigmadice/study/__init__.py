"""The synthetic-data study: read the study file, plan and check the models, train them, and collect their tables."""
