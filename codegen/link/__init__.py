"""Turns a program of kernels into a shared or a static library."""
