"""The benchmark as data and formulas."""
