"""System calls that the standard library lacks, under the kernel's names."""
