"""Run a model once, on real or fake tensors, and write down what it does.

While a run is recorded, these parts of torch are patched, and other threads pass through them:

- The metaclass of `autograd.Function` and the call of TorchScript functions, to see those calls.
- For several ranks, the methods of `ProcessGroup` and the default group.
- Before torch 2.9, operators such as `cond`, which are told about fxguard's dispatch modes.
"""
