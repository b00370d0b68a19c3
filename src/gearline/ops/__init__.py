"""The core operators: for each its shape rule, its NumPy meaning and its lowering."""
