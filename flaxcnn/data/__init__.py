"""Sources, splits, the Grain pipeline and augmentation."""
