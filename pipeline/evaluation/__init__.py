"""Evaluation: protocols, corruption, the repeated runs and their metrics."""
