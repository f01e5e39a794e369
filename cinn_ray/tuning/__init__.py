"""Building, checking, timing and choosing kernels. Knows neither Ray nor SQL."""
