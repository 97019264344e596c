"""Observed choices and preferences, and the files they come in."""

from dsirl.data.demonstrations import Demonstrations
from dsirl.data.preferences import Preferences
from dsirl.data.rows import Grouping, Rows

__all__ = ["Demonstrations", "Grouping", "Preferences", "Rows"]
