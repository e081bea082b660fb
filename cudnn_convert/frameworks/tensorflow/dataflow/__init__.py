"""What a graph computes, found by following its edges. Reading, rewriting and running share it.

`ops` is the graph, and `constants` and `weights` are its values that are known before it runs.
`sources` follows one step's value back, and `sequences` a whole sequence. `cell_steps` finds the
steps of cells, `runs` chains them, `handover` checks the states between them, and `cells` decides
what each cell is.
"""
