"""Convolution, pooling and normalisation: one signature each, lowered per platform."""
