"""Whether two engines agree, and if not, where they part."""
