"""Whatever a SYCL runtime offers."""
