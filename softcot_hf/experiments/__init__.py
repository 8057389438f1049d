"""Many runs side by side: sweeps, comparisons and reports."""
