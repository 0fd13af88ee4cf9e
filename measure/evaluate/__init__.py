"""The code inside a worker process that checks and times kernels, models and libraries."""
