"""From arguments to findings: sweep, apply the rules, repair, and sweep again."""
