"""The other kinds of objects: containers, tensors, generators, loaders and your own."""
