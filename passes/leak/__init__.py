"""FXG308: samples that leak into each other."""
