"""Generate small training scripts, and hold the dry run of each against its real run."""
