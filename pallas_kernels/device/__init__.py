"""Parts for kernels on any CUDA GPU: launching, register fragments, indexed access and the online softmax."""
