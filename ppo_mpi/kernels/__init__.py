"""The fused backend: small networks on a CPU, as compiled kernels. It needs no torch.

A gradient step goes from `backend`, through the tape that `losses` wrote, to Adam in `weights`.
"""
