"""The ways to decide sizes. `strategy.py` says what each may assume and must leave behind."""
