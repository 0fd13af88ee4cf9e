"""The command line. Commands import the compiler only when they run, so that `run` starts fast."""
