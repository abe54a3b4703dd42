"""Two pretend GPUs, ``cuda:0`` and ``cuda:1``, for a CPU build of torch.

Their tensors are real CUDA tensors to torch, and the CPU's kernels do the work. They model lazy
streams, events, pinned memory, generators and contexts, and count bytes. They do not model NCCL,
CUDA graphs, the caching allocator or speed. The C++ is written against the pinned torch.
"""
