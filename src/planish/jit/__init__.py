"""Program: guards, variants, and compiling on a miss."""
