"""cd tests && python -m texts: write each stored text anew."""

from texts import HERE, MODELS, SCRIPTS, text_of

if __name__ == "__main__":
    for name in (*MODELS, *SCRIPTS):
        (HERE / f"{name}.txt").write_text(text_of(name), "utf-8")
