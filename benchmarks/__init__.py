"""Timings of flaxcnn beside PyTorch and stock Flax."""
