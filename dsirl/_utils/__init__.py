"""Helpers that every layer may use. They know no MDP and no model."""
