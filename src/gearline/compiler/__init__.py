"""Options, and the compiler's stages in order."""
