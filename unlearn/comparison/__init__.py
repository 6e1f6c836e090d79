"""Many runs of `fit`, and one table of them."""
