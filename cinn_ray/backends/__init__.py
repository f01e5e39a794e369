"""Printing, compiling and launching kernels."""
