"""Whether a stage fits an accelerator, by arithmetic on shapes."""
