"""FXG101: a normalisation sees one value per channel."""
