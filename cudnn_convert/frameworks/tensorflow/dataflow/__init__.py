"""What a graph computes, found by following its edges. Reading, rewriting and running share it."""
