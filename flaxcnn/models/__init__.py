"""Linen models."""
