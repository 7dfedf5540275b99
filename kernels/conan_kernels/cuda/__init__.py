"""Triton-lang kernels. This module alone imports without Triton-lang."""

LARGEST_TILE = 1024
"""The most rows that one program sorts. Longer templates take several passes."""
