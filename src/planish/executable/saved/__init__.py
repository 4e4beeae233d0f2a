"""The saved file (private): its container, its lasting schema, and a codec for the rest."""
