"""The built-in rules. A small one is a file. A large one, or a family that shares code, is a package.

They import only `fxguard.rules`, as a rule in another package would. Saved models name the `Repair` classes here by
import path, so those paths and their attributes must stay; the files that only re-export keep older paths working.
"""
