"""A regular package, so that the tests find this `benchmarks` and not the one that Opacus installs."""
