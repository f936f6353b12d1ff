"""What tests and benchmarks share. It is not installed with the product."""
