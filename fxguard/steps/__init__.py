"""How a job gets from a batch to its loss: a loss, a function, or a trainer's own step."""
