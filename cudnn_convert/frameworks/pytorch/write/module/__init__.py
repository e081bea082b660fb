"""A graph as PyTorch source. Writing needs no torch.

The file will be executed, so text from a checkpoint reaches it only through `syntax.identifier`
and `syntax.literal`.
"""
