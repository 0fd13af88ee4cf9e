"""The kernel IR, its lowering to machine code, and the linking of libraries."""
