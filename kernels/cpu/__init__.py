"""The C++ path: fp32 arithmetic on packed weights, in one fixed order."""
