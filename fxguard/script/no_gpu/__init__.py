"""Run a script that names CUDA on the CPU. All of this runs in the script's processes."""
