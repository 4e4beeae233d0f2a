"""What a C library does differently on Linux."""
