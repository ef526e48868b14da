"""The two ways to run a program on tensors: direct launch, and through XLA by DLPack."""
