"""Print rules.md from the rules' docstrings."""

from fxguard import models_zoo
from fxguard.diagnose import registry

if __name__ == "__main__":
    rules = [rule for rule in registry.installed() if rule.code.startswith("FXG")]
    zoo = {name: models_zoo.load(name).code for name in models_zoo.names()}
    print(
        "# Rules\n\n`make docs` writes this page from the rules' docstrings. `fxguard explain CODE` prints one entry.\n"
    )
    print("| Code | Name | Finds |\n|---|---|---|")
    for rule in rules:
        print(f"| {rule.code} | [{rule.name}](#{rule.code.lower()}-{rule.name}) | {rule.title()} |")
    for rule in rules:
        print(f"\n## {rule.code} {rule.name}\n\n{rule.explanation()}")
        if shown := [f"`zoo:{name}`" for name, code in zoo.items() if code == rule.code]:
            print(f"\nShown by {', '.join(shown)}.")
