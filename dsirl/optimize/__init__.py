"""Maximize one objective for many data sets at once. This package knows no model: see `objective.py`."""
