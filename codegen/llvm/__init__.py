"""Lowers kernel IR to LLVM IR for each kind of target, and that to machine code."""
