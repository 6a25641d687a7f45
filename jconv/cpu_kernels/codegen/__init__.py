"""Emission of LLVM IR. Nothing in this package knows about convolutions."""
