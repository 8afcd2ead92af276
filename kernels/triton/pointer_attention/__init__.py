"""Additive attention with coverage."""
