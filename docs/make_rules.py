"""Print rules.md from the rules' docstrings."""

import itertools

from fxguard import models_zoo
from fxguard.diagnose import registry

if __name__ == "__main__":
    rules = [rule for rule in registry.installed() if rule.code.startswith("FXG")]
    zoo = {name: models_zoo.load(name).code for name in models_zoo.names()}
    print(
        "# Rules\n\n`make docs` writes this page from the rules' docstrings. `fxguard explain CODE` prints one entry.\n"
    )
    print("| Codes | Rules |\n|---|---|")
    for hundred, family in itertools.groupby(rules, lambda rule: rule.code[:4]):
        links = (f"[{rule.name}](#{rule.code.lower()}-{rule.name})" for rule in family)
        print(f"| {hundred}xx | {', '.join(links)} |")
    for rule in rules:
        print(f"\n## {rule.code} {rule.name}\n\n{rule.explanation()}")
        if shown := [f"`zoo:{name}`" for name, code in zoo.items() if code == rule.code]:
            print(f"\nShown by {', '.join(shown)}.")
