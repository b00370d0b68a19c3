"""The core operators: for each its shape rule, its NumPy meaning, any gradient, and if it is indexed its `element`."""
