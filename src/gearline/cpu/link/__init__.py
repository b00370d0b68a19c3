"""Links object files into one position-independent image."""
