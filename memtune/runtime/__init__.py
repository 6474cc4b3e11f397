"""Devices, copy streams, the compiler, the process group and the disk: the only place that says `torch.cuda`."""
