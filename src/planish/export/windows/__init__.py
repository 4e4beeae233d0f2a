"""What a C library does differently on Windows."""
