"""The templates for a CPU and for a microcontroller."""
