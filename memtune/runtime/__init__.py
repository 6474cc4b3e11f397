"""Devices, number types, transfers, memory readings and the process group: the only place that says `torch.cuda`."""
