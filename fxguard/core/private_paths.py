"""Private names of torch's that are needed before it is imported, written as `confine.stand_ins` takes them.

Where a torch lacks one, it gets no stand-in, and the kernel's guard refuses what that would have diverted.
"""

#: Where `torch.save` and `torch.export.save` open their file.
ARCHIVE_WRITER = "torch._C:PyTorchFileWriter/__init__"
