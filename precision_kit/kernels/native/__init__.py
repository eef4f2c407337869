"""The C kernels for x86-64 CPUs. pip compiles `csrc/` into a plain library, which `library.py` loads."""
