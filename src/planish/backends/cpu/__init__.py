"""The CPU back end (private): vector code through LLVM, on a pool of native threads."""
