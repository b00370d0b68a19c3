"""The machine code that interprets a plan and shares its tasks among threads."""
