"""Compiles a graph and a log into a library: tasks, their schedules, and the memory plan."""
