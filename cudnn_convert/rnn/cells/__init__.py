"""Recognises an LSTM, a GRU or a plain cell in a framework's graph, by its arithmetic.

A framework translates its nodes into `terms`. `recogniser` matches those against the equations of
the cells, and `equations` holds the result and builds the weights.
"""
