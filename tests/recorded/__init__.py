"""The reports of the zoo and of the fuzzer's first seeds, kept as text so that `git diff` shows what a change does."""
