"""What code is generated for: instruction sets, processors, GPUs, and the names of targets."""
