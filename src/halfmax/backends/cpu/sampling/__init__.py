"""The CPU kernels of `sample` and `topk_softmax`. docs/sampling.md describes the method."""
