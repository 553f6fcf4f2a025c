"""The format that each file suffix stands for. The CLI reads this before it loads anything heavy."""

SUFFIXES = {".txt": "text", ".md": "markdown", ".json": "json", ".sarif": "sarif", ".html": "html", ".htm": "html"}
