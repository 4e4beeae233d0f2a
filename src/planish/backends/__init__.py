"""Back ends (private): a fused graph's segments in, native code out."""
