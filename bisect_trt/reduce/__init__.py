"""Shrinking a fault to a reproducer."""
