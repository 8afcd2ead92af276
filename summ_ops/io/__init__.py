"""Checkpoint files and atomic writes."""
