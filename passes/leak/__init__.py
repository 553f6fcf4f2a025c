"""FXG308: samples that leak into each other.

`rule.py` asks the other files in this order:

1. `row_keeping.py` spares the runs if no call can mix its rows.
2. Three runs, with dropout and batch statistics off, show which tensors are mixed.
3. `trail.py` follows those back from each output, and blames the first call that `suspects.py` knows to treat the batch
   as another kind of axis.
4. If there is none, `origins.py` finds where samples first mix, and blames that unless it is deliberate.

`sorting.py` and `equal_rows.py` find the leaks that those runs cannot show: rows that stay sorted, and a leak in a
piece of the batch.
"""
