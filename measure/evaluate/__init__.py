"""What runs inside a worker process: it checks and times kernels, models and libraries."""
