"""Checks that need an NVIDIA GPU and PyTorch; scripts/test-gpu runs them."""
