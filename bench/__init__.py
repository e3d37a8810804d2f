"""Checks and times gx beside its peers."""
