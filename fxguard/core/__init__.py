"""Small parts that every stage uses. They import no stage."""
