"""The core operators: for each its shape rule, its NumPy meaning, its lowering and any gradient."""
