"""The ops, wrapped functions and transformers' models, from PyTorch."""
