"""What schedules write LLVM IR with, and the way from that to object code."""
