"""Seeded random graphs, run on a backend and compared with the oracle."""
