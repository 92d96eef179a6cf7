"""Many runs of one algorithm, over seeds and settings."""
