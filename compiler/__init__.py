"""From a graph and a log to a library: tasks, their schedules, and the memory plan."""
