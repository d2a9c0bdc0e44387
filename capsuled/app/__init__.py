"""The `capsuled` program: its options, its log, and the assembly of all the other parts."""
